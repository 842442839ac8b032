"""Reference systems: they price a defense, and supply the traffic of the controls."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.config.objects import SystemConfig
from splitaudit.corpus.documents import DatasetSplit, count_within_budget
from splitaudit.corpus.partition import Partitioner, SampleSize, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.corpus.synthetic import generate_random_sentences
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.devices import choose_device, choose_search_dtype
from splitaudit.models.hidden_state_cache import HiddenStates
from splitaudit.results.schema import Cost
from splitaudit.runtime.deployment import connect_client
from splitaudit.runtime.training import compute_held_out_loss, run_training_steps
from splitaudit.simulation.cache import AuditCache
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.simulation.runtimes import start_target_system

CONTROL_DOCUMENT_COUNT = 16
CONTROL_TOKEN_BUDGET = 2048


class ZeroResponse:
    """A defense that discards the server's response."""

    messages = ("response",)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows * 0


def run_baseline_system(
    system: SystemConfig,
    split: DatasetSplit,
    cache: AuditCache,
    hidden_states: HiddenStates | None = None,
    records_all: bool = False,
) -> tuple[LabeledCapture, Cost]:
    """Return enough held-out traffic of `system` for a control, and its cost on all of `split`.

    Args:
        records_all: Record all held-out traffic. The defenses then draw the same noise as in an audit of `system`.
    """

    key = system.cache_key, records_all, tuple(split.training), tuple(split.held_out)

    def run_system() -> tuple[LabeledCapture, Cost]:
        recorded_count = count_within_budget(split.held_out, CONTROL_DOCUMENT_COUNT, CONTROL_TOKEN_BUDGET)
        with start_target_system(system, split, cache.open_artifacts(key), hidden_states) as target_system:
            captures, cost = target_system.capture_traffic(None if records_all else recorded_count)
        return captures[0], cost

    return cache.get_or_compute("baseline", key, run_system)


def compute_serverless_loss(system: SystemConfig, split: DatasetSplit, cache: AuditCache) -> float | None:
    """Return the held-out loss of the undefended `system`, if it skips the server's blocks in training and after."""

    def run_client() -> float | None:
        with connect_client(system, SecureGenerator()) as client:
            client.skips_server = True
            list(run_training_steps(client, split.training, system))
            return compute_held_out_loss(client, split.held_out)

    key = system.cache_key, tuple(split.training), tuple(split.held_out)
    return cache.get_or_compute("serverless", key, lambda: cache.open_artifacts(key).run_once("serverless", run_client))


def capture_unrelated_traffic(
    system: SystemConfig, max_length: int, tokenizer: Tokenizer, cache: AuditCache
) -> LabeledCapture:
    """Send random sentences of up to `max_length` tokens across the cut of `system`, with no training first."""
    # This runs beside the target and the attacker. It takes no training step, so it needs no adapters.
    dtype = "bfloat16" if supports_bfloat16(system.device) else system.dtype
    system = replace(
        system, runtime="torch", answer_tokens=0, replica_count=1, step_count=0, seed=0, tune="server", dtype=dtype
    )
    texts = [Text(sentence) for sentence in generate_random_sentences(CONTROL_DOCUMENT_COUNT)]
    partitioner = Partitioner(texts, tokenizer, scan_corpus(texts, {}), SequenceFormat(max_length, max_length), seed=0)
    split = partitioner.draw_partition(SampleSize(CONTROL_DOCUMENT_COUNT), SampleSize(0), 1.0)
    return run_baseline_system(system, split, cache)[0]


def supports_bfloat16(device_name: str) -> bool:
    return choose_search_dtype(choose_device(device_name)) == torch.bfloat16
