"""Builds the client and the server from a configuration, for audits, training and generation."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from transformers import PreTrainedModel

from splitaudit.capture.format import Manifest
from splitaudit.capture.recorder import Recorder
from splitaudit.common.errors import InputError
from splitaudit.common.files import create_private_directory
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import GRADIENTS, MAX_ROWS, Cut, Mode
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import ServeOptions
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.devices import choose_device, choose_model_dtype
from splitaudit.models.hidden_state_cache import HiddenStates
from splitaudit.models.lazy_model import load_frozen_model, load_own_blocks
from splitaudit.models.loading import get_position_limit, load_memory_mapped_model, load_meta_model, load_model
from splitaudit.models.parity import check_parity
from splitaudit.models.parts import ClientModel, ServerModel, find_blocks
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.runtime.client import Client
from splitaudit.runtime.connection import Connection, Link, LocalLink
from splitaudit.runtime.defense_weights import load_defense_weights
from splitaudit.runtime.keys import create_tls_context
from splitaudit.runtime.latent import LatentClientModel
from splitaudit.runtime.optimizer import PartOptimizer
from splitaudit.runtime.protocol import MAX_FRAME_BYTES, MAX_HEADER_BYTES, LatentConfig, Open, TrainingConfig
from splitaudit.runtime.replicas import Replicas
from splitaudit.runtime.server import MAX_ROW_PAIRS, Observer, Server
from splitaudit.runtime.transport import RemoteLink

Observe = Callable[[str, Mode], Observer]


def load_split_model(
    options: SystemConfig | ServeOptions, holder: Literal["client", "server", "both"], is_frozen: bool = False
) -> tuple[PreTrainedModel, range]:
    """Return the model and the server's block range, after checking that the parts equal the full model.

    Args:
        holder: The side that runs in this process. The other's weights take no memory, except in an adapter's model.
        is_frozen: Whether the weights may be shared, as nothing will change them.
    """
    device = choose_device(options.device)
    is_exact = not isinstance(options, SystemConfig) or options.mode == "training" or bool(options.remote)
    dtype = choose_model_dtype(options.dtype, device, is_exact)
    mapped_model = None if holder == "both" else load_memory_mapped_model(options.model)
    model = mapped_model or (load_frozen_model if is_frozen else load_model)(options.model, device, dtype)
    block_count = len(find_blocks(model))
    server_block_range = Cut.parse(options.cut).get_block_range(block_count)
    check_parity(model, server_block_range)
    if mapped_model:
        own_indices = [index for index in range(block_count) if (index in server_block_range) == (holder == "server")]
        model = load_own_blocks(mapped_model, device, dtype, own_indices, with_head=holder == "client")
    return model, server_block_range


def build_server(options: ServeOptions) -> Server:
    """Load the server's blocks. The keys are checked first, so that a wrong --keys fails before the load."""

    def create_recorder(session: str, mode: Mode) -> Recorder:
        assert options.record
        manifest = Manifest(model=options.model, cut=options.cut, mode=mode, session=session)
        return Recorder(options.record / f"{session}.capture", manifest)

    create_tls_context(options.keys, "server")
    if options.record:
        options.record.mkdir(parents=True, exist_ok=True)
    return Server(*load_split_model(options, "server"), create_recorder if options.record else None)


def check_defenses(system: SystemConfig, is_audit: bool = False) -> None:
    """Raise InputError, with the reason, if the defenses of `system` cannot run in its mode."""
    stack, mode = DefensePipeline(system.defenses), system.mode
    if stack.codec and mode != "training":
        raise InputError("The latent system mixes all the rows of a frame, so it only trains. Leave out `latent`.")
    if stack.codec and system.is_tune_given:
        raise InputError("The latent system freezes the model and trains its own codec. Leave out --tune.")
    if any(p.is_reproduction_only for p in stack.properties) and "leaky" not in (system.preset or ""):
        remedy = "Use --preset safe-decoys, or --preset leaky-decoys to study the leak."
        raise InputError(f"The study's decoys leak. {remedy if mode == 'training' else 'Leave them out.'}")
    if stack.view_only_descriptions and not is_audit:
        stage = stack.stages[stack.runnable_count]
        remedy = "Leave it out, or measure what it leaks with `splitaudit audit`."
        if stage.is_reversible and mode == "training":
            remedy += " It does run behind --defense latent."
        raise InputError(
            f"{stage.description} cannot really run here. It needs an enclave, secret sharing or transformed weights, "
            f"as a stock server's blocks give a wrong response under its key. {remedy}"
        )
    for index, stage in enumerate(stack.stages):
        is_view_only, reason = index >= stack.runnable_count, stage.properties.incompatibility_reason
        needs_client = stage.changes_input or stage.module is not None
        if needs_client and stack.codec:
            raise InputError(
                f"The latent system freezes the model and caches its states. Leave out {stage.description}."
            )
        if stage.module is not None and stage.properties.is_secret_key:
            raise InputError(f"{stage.description} is trainable, so it must really run. Do not declare is_secret_key.")
        if is_view_only and (needs_client or (reason and not stage.properties.is_secret_key and stack.codec)):
            raise InputError(f"{stage.description} must really run. Give it before {stack.view_only_descriptions[0]}.")
        if reason and not stage.properties.is_secret_key and not stack.codec:
            remedy = "Add --defense latent before it, or use --preset safe-decoys."
            raise InputError(
                f"{stage.description} cannot precede a model's blocks: {reason}. "
                + (remedy if mode == "training" else "Leave it out: it needs the latent system, which only trains.")
            )
        if mode == "inference" and set(stage.messages) <= set(GRADIENTS):
            raise InputError(f"{stage.description} acts on gradients, and inference sends none. Leave it out.")
        if system.answer_tokens and stage.is_reversible and not is_view_only:
            raise InputError(
                f"{stage.description} cannot be used while generating: the server would cache rows that the "
                "client takes back. Leave it out"
                + (", or audit prompts alone with --answer-tokens 0." if is_audit else ".")
            )
    if stack.span_replacer:
        # Its model and files are loaded on first use.
        list(stack.span_replacer.iter_replaced_spans("text"))
    if stack.correction and (mode != "training" or system.remote or len(stack.stages) > 1):
        raise InputError(
            "Mixup's published correction needs the server's blocks at the unmixed rows, so a real client would "
            "send them. It runs only for training in one process, with no other defense. Leave out correct=true."
        )


def compute_window_length(system: SystemConfig) -> int:
    """Return the length of the longest sequence that can cross the cut, with room for its answer tokens."""
    model, defenses = load_meta_model(system.model), DefensePipeline(system.defenses)
    max_length = min(get_position_limit(model), _get_max_step_rows(model))
    if defenses.codec:
        # The other half of a frame is left for decoys.
        max_length = min(max_length, math.isqrt(MAX_ROW_PAIRS // system.batch_size) // 2)
    if defenses.get_stages("text"):
        # Such a defense may lengthen the text.
        max_length = max_length * 2 // 3
    for properties in defenses.properties:
        if properties.padding_multiple and properties.padding_multiple <= max_length:
            max_length -= max_length % properties.padding_multiple
    return max(max_length - max(0, system.answer_tokens - 1), max_length // 4)


def check_length(client: Client, sequence_length: int, batch_size: int, length_remedy: str, batch_remedy: str) -> None:
    """Raise InputError, with the matching remedy, if a step exceeds the model's positions or a frame's rows.

    The frame limit applies in one process too, so that an audited system can be deployed.
    """
    model = client.model.body
    if sequence_length > get_position_limit(model):
        raise InputError(
            f"Sequence length {sequence_length:,} exceeds the model's maximum of "
            f"{get_position_limit(model):,} positions. {length_remedy}"
        )
    if sequence_length * batch_size > _get_max_step_rows(model):
        raise InputError(
            f"A step of {batch_size:,} sequences of {sequence_length:,} tokens exceeds the maximum of "
            f"{_get_max_step_rows(model):,} rows. {batch_remedy if batch_size > 1 else length_remedy}"
        )


def _get_max_step_rows(model: PreTrainedModel) -> int:
    row_bytes = 4 * model.config.get_text_config().hidden_size + 8
    return min(MAX_ROWS, (MAX_FRAME_BYTES - 2 * MAX_HEADER_BYTES) // row_bytes)


@contextmanager
def connect_client(
    system: SystemConfig,
    secret: SecureGenerator,
    observe: Observe | None = None,
    states: HiddenStates | None = None,
) -> Iterator[Client]:
    """Yield a client that is connected to its servers. It keeps their blocks only as the latent system's teacher.

    Args:
        system: The model, cut, defenses and servers.
        secret: The source of the defenses' randomness.
        observe: Creates the recorder of an in-process server's view, from the session id and the mode.
        states: The latent system's cache of frozen hidden states, to share between clients.

    Raises:
        PeerError: A server is unreachable, or holds other blocks or weights.
    """
    mode, defenses = system.mode, DefensePipeline(system.defenses)
    holder: Literal["client", "both"] = "client" if system.remote and not defenses.codec else "both"
    model, server_block_range = load_split_model(system, holder, not system.trains_client or bool(defenses.codec))
    defenses.setup(model, lambda: load_tokenizer(system.model))
    has_defense_weights = load_defense_weights(defenses, system.model)
    latent_config = None
    if defenses.codec:
        latent_config = LatentConfig(
            width=defenses.codec.width, radial=not any(p.scales_rows for p in defenses.properties)
        )
    training_config = TrainingConfig(
        tune=system.tune,
        learning_rate=system.learning_rate,
        lora_rank=system.lora_rank,
        dropout=system.dropout,
        code=latent_config,
    )
    with ExitStack() as stack:
        local = Server(model, server_block_range, observe)
        links = [stack.enter_context(closing(link)) for link in _open_links(system, local)]
        servers = Replicas([Connection(link, local.hello) for link in links])
        servers.send_request(Open(mode=mode, plan=training_config))
        # Before the client's optimizer is built, as this one freezes the few weights that both parts refer to.
        part = (
            local.create_trainable_model(training_config)
            if training_config.code
            else ServerModel(model, server_block_range)
        )
        shapes = {name: value.shape for name, value in PartOptimizer(part, training_config).weights.items()}
        part.requires_grad_(False)
        client_model: ClientModel | LatentClientModel
        if defenses.codec:
            with fork_seeded_rng("codec", system.seed):
                client_model = LatentClientModel(
                    model, server_block_range, defenses.codec, {} if states is None else states
                )
        else:
            client_model = ClientModel(model, server_block_range)
        client = Client(client_model, servers, defenses, training_config, secret)
        if mode != "training":
            # Its weights may be shared.
            client_model.requires_grad_(False)
        client.server_shapes = shapes
        client.has_defense_weights = has_defense_weights
        if isinstance(links[0], LocalLink) and isinstance(links[0].session.model, ServerModel):
            client.server_blocks = links[0].session.model
        del model, local, part
        yield client


@contextmanager
def record_ground_truth(client: Client, system: SystemConfig, out: Path | None) -> Iterator[None]:
    """Write the truth to `out/private`, in one capture for each server that records its view."""
    with ExitStack() as stack:
        recorders = []
        for connection in client.servers.connections:
            if connection.recording and out:
                manifest = Manifest(
                    model=system.model,
                    cut=system.cut,
                    mode=system.mode,
                    session=connection.session,
                    defenses=system.defense_specs,
                )
                path = create_private_directory(out / "private") / f"{connection.session}.capture"
                recorders.append(stack.enter_context(Recorder(path, manifest)))

        def record_truth(truth: dict) -> None:
            for recorder in recorders:
                recorder.add_truth(truth)

        client.truth_callback = record_truth
        yield


def _open_links(system: SystemConfig, local: Server) -> Iterator[Link]:
    if remote := system.remote:
        context = create_tls_context(remote.keys_directory, "client")
        yield from (RemoteLink(address, context, remote.timeout, local.max_frame_bytes) for address in remote.addresses)
        return
    yield LocalLink(local, "in this process" if system.replica_count == 1 else "replica 1")
    # Replicas all see the same traffic, so the first records for all.
    non_recording_server = copy.copy(local)
    non_recording_server.observe = None
    yield from (LocalLink(non_recording_server, f"replica {number + 1}") for number in range(1, system.replica_count))
