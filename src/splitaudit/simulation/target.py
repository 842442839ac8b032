"""The system under audit. It keeps running, so that channel evaluators can run experiments on it."""

import copy
import hashlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.capture.format import Manifest
from splitaudit.common.progress import track_progress
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.config.objects import SystemConfig
from splitaudit.corpus.documents import DatasetSplit, Document
from splitaudit.defenses.base import compute_root_mean_square
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.hidden_state_cache import HiddenStates
from splitaudit.models.lazy_model import LazyModel
from splitaudit.results.schema import Cost
from splitaudit.results.scores import GENERATED_TRAFFIC
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.checkpoints import load_trained_weights, restore_checkpoint, save_checkpoint
from splitaudit.runtime.client import Client, compute_token_losses
from splitaudit.runtime.connection import LocalLink
from splitaudit.runtime.deployment import check_length, connect_client
from splitaudit.runtime.training import compute_held_out_loss, compute_perplexity, run_training_steps, split_batches
from splitaudit.simulation.artifacts import TrainingArtifacts
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.simulation.step_recorder import StepRecorder
from splitaudit.simulation.view_defenses import ViewDefenses

MAX_EPOCHS = 16
# A generation step costs about the same for one sequence as for several, so its batches are larger.
GENERATION_BATCH_ROWS = 2048
# A checkpoint takes about a tenth of this time to write. A shorter training is repeated after a kill instead.
MIN_TRAINING_SECONDS_PER_SAVED_WEIGHT = 2e-7


def build_manifest(system: SystemConfig) -> Manifest:
    return Manifest(model=system.model, cut=system.cut, mode=system.mode, defenses=system.defense_specs)


class TargetSystem:
    """Each experiment starts from the end of training, so its result does not depend on the others."""

    def __init__(
        self,
        system: SystemConfig,
        split: DatasetSplit,
        artifacts: TrainingArtifacts,
        hidden_states: HiddenStates | None,
        exit_stack: ExitStack,
    ) -> None:
        self.system = system
        self.split = split
        # Audits that share a training run may hold out different documents.
        self._sample_name = hashlib.sha256(repr(split.held_out).encode()).hexdigest()[:16]
        self._artifacts = artifacts
        self._hidden_states = hidden_states
        self._exit_stack = exit_stack
        # An audit must be repeatable, so its noise and keys derive from the seed. The attacker never gets it.
        self._generator = SecureGenerator(f"audit {system.seed}".encode())
        defenses = DefensePipeline(system.defenses)
        runnable_count = defenses.runnable_count
        self.is_latent = defenses.codec is not None
        self._runnable_system = replace(system, defenses=system.defenses[:runnable_count])
        self._view_defenses = ViewDefenses(system.defenses[runnable_count:], self._generator.derive("view"))
        self._step_recorder = StepRecorder(build_manifest(system), self._view_defenses)

    @property
    def epoch_count(self) -> int:
        return -(-(self.system.step_count or 0) * self.system.batch_size // max(1, len(self.split.training)))

    @cached_property
    def client(self) -> Client:
        """The client after training."""
        system, split = self._runnable_system, self.split
        connection = connect_client(system, self._generator, lambda *_: self._step_recorder, self._hidden_states)
        client = self._exit_stack.enter_context(connection)
        max_length = max(len(document.tokens) for document in (*split.training, *split.held_out))
        batch_size = system.batch_size if split.training else 1
        sequence_length = max_length + max(0, system.answer_tokens - 1)
        check_length(client, sequence_length, batch_size, "Lower --answer-tokens.", "Lower --batch.")
        client.truth_callback = self._step_recorder.add_truth
        if self._artifacts.record.has_checkpoint:
            restore_checkpoint(self._artifacts.directory, client)
        elif split.training:
            self._train_client(client)
        self._trained_defense_state = client.defenses.state_dict()
        return client

    def capture_traffic(self, recorded_count: int | None = None) -> tuple[list[LabeledCapture], Cost]:
        """Train, and send the held-out documents.

        Args:
            recorded_count: Record only this many held-out sequences. The cost covers all of them.

        Returns:
            The held-out capture, then the training capture if there is one; and the cost.
        """
        held_out = self.split.held_out
        recorded = held_out[:recorded_count]

        def send_held_out() -> float | None:
            with nullcontext() if self.split.training else self._measure_speed(self.client):
                return self._send_documents(recorded)

        capture, loss = self._capture_experiment("held-out", send_held_out)
        if loss is None or len(recorded) < len(held_out):
            loss = self._run_experiment("loss", lambda: compute_held_out_loss(self.client, held_out))
        assert self._artifacts.record.speed
        bytes_per_token, seconds_per_step = self._artifacts.record.speed
        cost = Cost(
            held_out_loss=loss,
            perplexity=compute_perplexity(loss),
            bytes_a_token=bytes_per_token,
            seconds_a_step=seconds_per_step,
        )
        has_training_capture = self._artifacts.records_training and self.split.training
        return [capture, self._artifacts.open_capture("training")] if has_training_capture else [capture], cost

    def move_captures(self, destination: Path) -> None:
        """Move the captures of the training and of the experiments into `destination`. No experiment may follow."""
        directory = self._artifacts.directory
        self._artifacts.clear_record()
        for path in (*directory.glob("*.capture"), *directory.glob(f"{self._sample_name}/*.capture")):
            shutil.move(path, destination / path.name)

    def compute_teacher_loss(self) -> float | None:
        """Return the held-out loss of the latent system's frozen model, in nats per token."""

        def compute_loss() -> float:
            client, total = self.client, 0.0
            assert client.latent
            for documents in split_batches(self.split.held_out):
                batch = Batch.from_documents(documents, client.device)
                final_states = client.latent.run_teacher(batch.input_ids, batch.mask.long())
                total += float(compute_token_losses(client.model.head, final_states, batch.targets).sum())
            return total / max(1, sum(document.label_count for document in self.split.held_out))

        return self._run_experiment("teacher", compute_loss)

    def build_white_box_attacker(self, public_attacker: Knowledge) -> Knowledge:
        """Return `public_attacker` with the trained weights."""
        if not self._artifacts.white_box_attacker:
            model = copy.deepcopy(public_attacker.model)
            adapted_model = load_trained_weights(model, self.client)
            if adapted_model is not model:
                adapted_model.merge_and_unload()  # type: ignore[operator]
            weights = LazyModel(model.requires_grad_(False))
            self._artifacts.white_box_attacker = replace(public_attacker, weights=weights, cache={})
        return self._artifacts.white_box_attacker

    def get_defense_state(self) -> dict[str, Tensor]:
        """Return the state of the defenses that have parameters, after training. The other defenses' may hold text."""
        modules = self.client.defenses.modules
        keys = (f"{index}.{name}" for index, module in modules.items() for name in module.state_dict())
        return {key: self._trained_defense_state[key] for key in keys}

    def capture_repeated_traffic(self, count: int, repeat_count: int) -> LabeledCapture:
        """Record the activations of the first `count` held-out sequences `repeat_count` times, with fresh noise."""

        def send_repeats() -> None:
            for _ in range(repeat_count):
                self.client.secret = self.client.secret.derive("again")
                self._send_activations(self.split.held_out[:count])

        return self._capture_experiment(f"repeated.{count}", send_repeats)[0]

    def capture_generated_traffic(self, count: int) -> LabeledCapture:
        """Send the first `count` held-out sequences, with generated answers in place of the recorded ones."""
        documents = [*map(_remove_recorded_answer, self.split.held_out[:count])]
        return self._capture_experiment(f"{GENERATED_TRAFFIC}.{count}", lambda: self._send_documents(documents))[0]

    def capture_perturbed_traffic(self, count: int, amplitude: float) -> LabeledCapture:
        """Send the first `count` held-out sequences while the server adds `amplitude` times a row's RMS as noise."""

        def perturb_response(response: Tensor) -> Tensor:
            # Replicas collude: each draws the same noise for the same rows, so that their median keeps it.
            noise = SecureGenerator(str(float(response.detach().float().sum())).encode()).normal_like(response)
            return response + amplitude * compute_root_mean_square(response) * noise

        def send_perturbed() -> None:
            with self._replace_responses(perturb_response):
                self._send_documents([*map(_remove_recorded_answer, self.split.held_out[:count])])

        return self._capture_experiment(f"{amplitude:g}x-perturbed.{count}", send_perturbed)[0]

    def measure_canary_loss_reduction(
        self, canaries: Sequence[Document], member_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Train on `canaries[:member_count]`, and measure how far each canary's loss falls.

        This is the one experiment that changes weights: the server's stay updated, so it must run last.

        Returns:
            Two arrays of shape `[len(canaries)]`, in nats: the reduction with only the server's updated weights, and
            the reduction with those of both sides.
        """
        self._reset_state(f"canaries {member_count}")
        client, batch_size = self.client, self.system.batch_size
        initial_losses = self._compute_undefended_losses(canaries)
        client_weights = {name: value.detach().to("cpu", copy=True) for name, value in client.optimizer.weights.items()}
        batch_starts = [*range(0, member_count, batch_size)] * min(MAX_EPOCHS, max(1, self.epoch_count))
        for start in track_progress(batch_starts, "Training on canaries"):
            members = canaries[start : min(member_count, start + batch_size)]
            client.train(Batch.from_documents(members, client.device), client.step, 0)
        joint_reduction = initial_losses - self._compute_undefended_losses(canaries)
        for name, value in client_weights.items():
            client.optimizer.weights[name].data.copy_(value)
        return initial_losses - self._compute_undefended_losses(canaries), joint_reduction

    @contextmanager
    def _replace_responses(self, transform: Callable[[Tensor], Tensor]) -> Iterator[None]:
        links = [connection.link for connection in self.client.servers.connections]
        with ExitStack() as hooks:
            for server_model in {link.session.model for link in links if isinstance(link, LocalLink)}:
                hooks.enter_context(server_model.register_forward_hook(lambda _, args, response: transform(response)))
            yield

    def _train_client(self, client: Client) -> None:
        artifacts, start_time = self._artifacts, time.perf_counter()
        losses: list[float] = []

        def run_steps() -> None:
            losses.extend(run_training_steps(client, self.split.training, self.system))

        def record_steps() -> None:
            path = artifacts.get_capture_path("training")
            recording = self._step_recorder.record_capture(path) if artifacts.records_training else nullcontext()
            with recording, self._measure_speed(client):
                run_steps()

        artifacts.run_once("training", record_steps)
        if not losses:
            # An earlier process recorded the steps, and left no checkpoint.
            run_steps()
        weight_count = sum(shape.numel() for shape in client.server_shapes.values())
        weight_count += sum(weights.numel() for weights in client.optimizer.weights.values())
        is_worth_saving = time.perf_counter() - start_time > weight_count * MIN_TRAINING_SECONDS_PER_SAVED_WEIGHT
        if artifacts.keep_checkpoint or (artifacts.is_resumable and is_worth_saving):
            save_checkpoint(artifacts.directory, client, losses)
            artifacts.record.has_checkpoint = True
            artifacts.save_record()

    def _compute_undefended_losses(self, documents: Sequence[Document]) -> np.ndarray:
        """No defense applies when a server runs its weights by itself."""
        defenses, self.client.defenses = self.client.defenses, DefensePipeline()
        batches = (Batch.from_documents(batch, self.client.device) for batch in split_batches(documents))
        with fork_seeded_rng("canaries"):
            losses = torch.cat([self.client.evaluate(batch) for batch in batches]).cpu().numpy()
        self.client.defenses = defenses
        return losses

    def _send_activations(self, documents: Sequence[Document]) -> None:
        for batch in split_batches(documents):
            view, truth = self.client.compute_activation_step(Batch.from_documents(batch, self.client.device))
            self._step_recorder.add(**view)
            self._step_recorder.add_truth(truth)

    def _send_documents(self, documents: Sequence[Document]) -> float | None:
        """Return the held-out loss, or None if any answer was generated."""
        client = self.client
        if not any(document.generates_answer for document in documents):
            backward_batch_size = self.system.batch_size if self.system.mode == "training" else None
            return compute_held_out_loss(client, documents, backward_batch_size)
        batches = [
            batch
            for generates_answer, run in groupby(documents, lambda document: document.generates_answer)
            for batch in (split_batches(run, GENERATION_BATCH_ROWS) if generates_answer else split_batches(run))
        ]
        for batch in track_progress(batches, "Generating answers"):
            if batch[0].generates_answer:
                client.generate(Batch.from_documents(batch, client.device, side="left"), self.system.answer_tokens)
            else:
                client.evaluate(Batch.from_documents(batch, client.device))
        return None

    def _capture_experiment(
        self, name: str, send_traffic: Callable[[], float | None]
    ) -> tuple[LabeledCapture, float | None]:
        def record_traffic() -> float | None:
            with self._step_recorder.record_capture(self._artifacts.get_capture_path(f"{self._sample_name}/{name}")):
                return send_traffic()

        loss = self._run_experiment(name, record_traffic)
        return self._artifacts.open_capture(f"{self._sample_name}/{name}"), loss

    def _run_experiment(self, name: str, experiment: Callable[[], float | None]) -> float | None:
        """Return the loss of `experiment`, which runs once for each `name`."""

        def run_from_trained_state() -> float | None:
            self._reset_state(name)
            return experiment()

        return self._artifacts.run_once(f"{self._sample_name}/{name}", run_from_trained_state)

    def _reset_state(self, experiment_name: str) -> None:
        self.client.secret = self._generator.derive(experiment_name)
        self._view_defenses.reset(self.client.secret.derive("view"))
        state = {name: value.clone() for name, value in self._trained_defense_state.items()}
        self.client.defenses.load_state_dict(state)

    @contextmanager
    def _measure_speed(self, client: Client) -> Iterator[None]:
        initial_byte_count = client.byte_count
        self._step_recorder.reset_timings()
        yield
        timings = self._step_recorder.timings
        # A held-out batch is larger than a training step's, so its time counts in proportion.
        seconds = timings.compute_median_seconds(self.system.batch_size if self.system.mode == "training" else None)
        self._artifacts.record.speed = (client.byte_count - initial_byte_count) / timings.token_count, seconds


def _remove_recorded_answer(document: Document) -> Document:
    """A recorded answer does not depend on the server's responses, so the model generates one instead."""
    if not document.has_recorded_answer:
        return document
    return replace(document.select_tokens(range(document.answer_start or 0)), generates_answer=True)
