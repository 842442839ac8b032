"""Stage 1: check all the input and load what it names. Bad input starts no long work and writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.attacks.base import Attack, Knowledge, find_attack
from splitaudit.attacks.recovery import check_view_matches_model, load_attacker
from splitaudit.audit.advice import list_given_options
from splitaudit.audit.sampling import Look, draw_looks
from splitaudit.common.errors import InputError, collect_input_errors
from splitaudit.config.objects import DataConfig, Policy, SystemConfig, ThreatModel
from splitaudit.config.options import TRAINED, AuditOptions
from splitaudit.corpus.partition import Partitioner, SequenceFormat
from splitaudit.corpus.reading import Text, read_texts
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.defenses.spec import build_stage
from splitaudit.importers.placement import Worker, place_blocks
from splitaudit.models.loading import load_meta_model
from splitaudit.models.parts import find_blocks
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.runtime.deployment import check_defenses, compute_window_length
from splitaudit.runtime.memory_plan import fit_to_memory
from splitaudit.scoring.secrets import count_recorded_secrets
from splitaudit.simulation.cache import AuditCache
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.recorded import open_captures
from splitaudit.simulation.runtimes import check_runtime

# The candidate search needs memory quadratic in a sequence's length. Only `--length` allows a longer one.
MAX_WINDOW_LENGTH = 4096
# The bound on token ids where there is no model.
MAX_VOCABULARY_SIZE = 2**24


@dataclass(frozen=True)
class AuditPlan:
    """Everything that the later stages read. Exactly one of `recorded` and `partitioner` is set."""

    # For a capture, the system that it declares.
    system: SystemConfig
    data: DataConfig
    threat_model: ThreatModel
    policy: Policy
    show_text: bool
    # The options as protocol.json stores them.
    stored_options: dict[str, Any]
    # The options that the advice repeats in its commands.
    given_options: dict[str, Any]
    # The audited model, then the attacker's if it is another.
    model_names: list[str]
    attacks: dict[str, Attack]
    # A capture that names no model has neither. The latent system has no `knowledge`, as it sends no hidden states.
    tokenizer: Tokenizer | None
    knowledge: Knowledge | None
    # By declared secret, its occurrences in the data.
    secrets_present: dict[str, int]
    # The defaults that were changed to fit the memory.
    notes: list[str]
    # With `--ngl`, the machines that together are the server.
    workers: list[Worker]
    recorded: AuditInputs | None
    partitioner: Partitioner | None

    def iter_looks(self) -> Iterator[Look | None]:
        """Yield the samples in turn. A capture has one look, which is None, as it is read whole."""
        if self.partitioner:
            system = self.system
            yield from draw_looks(self.partitioner, self.data.document_count, system.step_count, system.batch_size)
        else:
            yield None


def plan_audit(options: AuditOptions, cache: AuditCache) -> AuditPlan:
    """Turn `options` into a plan.

    Raises:
        InputError: With one line for each independent problem.
    """
    data = DataConfig.from_options(options)
    threat_model = ThreatModel.from_options(options)
    system, workers, recorded = _resolve_system(options, data)
    model_names = [name for name in (system.model, threat_model.attacker_model) if name and name != TRAINED]
    tokenizer = knowledge = partitioner = None
    notes: list[str] = []
    with collect_input_errors() as check:
        attacks = {spec: check(partial(find_attack, spec)) for spec in threat_model.attack_specs}
        stages = [check(partial(build_stage, spec)) for spec in system.defenses]
        if model_names:
            load = partial(load_tokenizer, *model_names)
            tokenizer = check(partial(cache.get_or_replace, "tokenizer", tuple(model_names), load))
        texts = check(partial(load_texts, data, cache)) if data.path else []
        if all(stages) and not recorded:
            check(partial(check_defenses, system, is_audit=True))
            check(partial(check_runtime, system))
        fitted = (system, notes)
        if tokenizer and all(stages) and not recorded:
            fitted = check(partial(fit_to_memory, system, is_audit=True))
        system, notes = fitted or (system, notes)
        if fitted and tokenizer and system.cut and not any(stage and stage.properties.is_codec for stage in stages):
            knowledge = check(partial(_load_knowledge, model_names[-1], tokenizer, system, cache))
    if threat_model.attacker_model == TRAINED and not knowledge:
        raise InputError("The latent system freezes the model. Leave out --attacker-model trained.")
    if data.secrets and not tokenizer:
        raise InputError("A --secret is looked for in the text, which needs a tokenizer. Give --model.")
    if recorded:
        check_traffic_matches_model(recorded, knowledge)
        truths = [truth for capture in recorded.sources for truth in capture.truths]
        secrets_present = count_recorded_secrets(truths, tokenizer, dict(data.secrets))
    else:
        partitioner = _create_partitioner(texts, tokenizer, system, data)
        secrets_present = {name: int(counts.sum()) for name, counts in partitioner.scan.secret_counts.items()}
    plan = AuditPlan(
        system=system,
        data=data,
        threat_model=threat_model,
        policy=Policy.from_options(options),
        show_text=options.show_text,
        # A pattern may spell out a secret.
        stored_options=options.model_dump(mode="json", exclude={"out", "secret", "junit"}),
        given_options=list_given_options(options),
        model_names=model_names,
        attacks=attacks,
        tokenizer=tokenizer,
        knowledge=knowledge,
        secrets_present=secrets_present,
        notes=notes,
        workers=workers,
        recorded=recorded,
        partitioner=partitioner,
    )
    # Drawing the first sample rejects data that has no usable document.
    next(plan.iter_looks())
    return plan


def _resolve_system(options: AuditOptions, data: DataConfig) -> tuple[SystemConfig, list[Worker], AuditInputs | None]:
    """Return the system as a capture declares it or as `--ngl` cuts it, its workers, and the capture."""
    system = SystemConfig.from_options(options)
    if data.capture_path:
        recorded = open_captures(data.capture_path, data.truth_path, system)
        manifest, defenses = recorded.manifest, tuple(recorded.defenses)
        declared = replace(system, model=manifest.model or "", cut=manifest.cut or "", mode=manifest.mode)
        return replace(declared, defenses=defenses), [], recorded
    if options.ngl is None:
        return system, [], None
    workers = place_blocks(len(find_blocks(load_meta_model(system.model))), options.ngl, options.tensor_split or [1])
    return replace(system, cut=str(workers[0].blocks.start)), workers, None


def load_texts(data: DataConfig, cache: AuditCache) -> Sequence[Text]:
    return cache.get_or_compute("texts", data.source, partial(read_texts, *data.source))


def check_traffic_matches_model(inputs: AuditInputs, knowledge: Knowledge | None) -> None:
    """Raise InputError if the widths, positions or token ids of the traffic are not those of the attacker's model."""
    vocabulary_size = knowledge.scorer.vocabulary_size if knowledge else MAX_VOCABULARY_SIZE
    for capture in inputs.sources:
        if knowledge:
            check_view_matches_model(capture.view, knowledge)
        real_tokens = (truth.tokens[truth.real_rows] for truth in capture.truths)
        if any(((tokens < 0) | (tokens >= vocabulary_size)).any() for tokens in real_tokens):
            raise InputError(
                f"input_ids in {capture.view.path} lie outside the {vocabulary_size} tokens of the model. "
                "Name the model that made the traffic, and mark padding in attention_mask."
            )


def _load_knowledge(model_name: str, tokenizer: Tokenizer, system: SystemConfig, cache: AuditCache) -> Knowledge:
    """Audits of one model and cut share the attacker that assumes no defense, and so its controls."""
    key = model_name, system.cut, system.device

    def load_undefended() -> Knowledge:
        # It holds the previous model's weights too.
        cache.evict_entries("adaptive attacker")
        return load_attacker(model_name, tokenizer, system.cut, system.device)

    undefended = cache.get_or_replace("attacker", key, load_undefended)
    if not system.defenses:
        return undefended
    derive = partial(undefended.derive_attacker, list(system.defenses))
    return cache.get_or_replace("adaptive attacker", (key, *system.defense_specs), derive)


def _create_partitioner(
    texts: Sequence[Text], tokenizer: Tokenizer, system: SystemConfig, data: DataConfig
) -> Partitioner:
    window_length = min(compute_window_length(system), MAX_WINDOW_LENGTH + (data.length or 0))
    answer_tokens = system.answer_tokens if system.mode == "inference" else None
    sequence_format = SequenceFormat(window_length, data.length, data.short, answer_tokens)
    scan = scan_corpus(texts, data.secrets)
    return Partitioner(texts, tokenizer, scan, sequence_format, system.seed, data.property_column)
