"""The training loop and the held-out loss, as audits and real runs both use them."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from splitaudit.common.progress import track_progress
from splitaudit.config.objects import SystemConfig
from splitaudit.corpus.documents import Document, group_windows
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.client import Client

HELD_OUT_BATCH_ROWS = 256
PREFETCH_DOCUMENT_COUNT = 32


def run_training_steps(
    client: Client, documents: Sequence[Document], system: SystemConfig, start: int = 0
) -> Iterator[float]:
    """Yield the loss of each step from `start`. A batch depends on its step index alone, so a run can resume."""
    step_count, batch_size = system.step_count or 0, system.batch_size
    stream = _prefetch_hidden_states(
        client, islice(_iterate_epochs(documents, system.seed), start * batch_size, step_count * batch_size)
    )
    for step in track_progress(range(start, step_count), "Training"):
        yield client.train(Batch.from_documents([*islice(stream, batch_size)], client.device), step, system.seed)


def _iterate_epochs(documents: Sequence[Document], seed: int) -> Iterator[Document]:
    generator, groups = random.Random(seed), group_windows(documents)
    yield from documents
    while True:
        yield from chain(*generator.sample(groups, len(groups)))


def _prefetch_hidden_states(client: Client, documents: Iterator[Document]) -> Iterator[Document]:
    while window := [*islice(documents, PREFETCH_DOCUMENT_COUNT)]:
        if client.latent:
            client.latent.frozen.prepare(document.tokens for document in window)
        yield from window


def split_batches(documents: Iterable[Document], max_rows: int = HELD_OUT_BATCH_ROWS) -> list[list[Document]]:
    """Split into consecutive batches of at most `max_rows` rows with their padding, or of one longer sequence."""
    batches: list[list[Document]] = []
    max_length = 0
    for document in documents:
        max_length = max(max_length, len(document.tokens))
        if batches and max_length * (len(batches[-1]) + 1) <= max_rows:
            batches[-1].append(document)
        else:
            batches.append([document])
            max_length = len(document.tokens)
    return batches


def compute_held_out_loss(
    client: Client, documents: Sequence[Document], backward_batch_size: int | None = None
) -> float | None:
    """Cross-entropy in nats a token, with the defenses on. None if no token has a label.

    With `backward_batch_size`, gradients cross too, at the size that they have in a training step of that batch size.
    """
    labels, total = sum(document.label_count for document in documents), 0.0
    scale = len(documents) / (max(1, labels) * backward_batch_size) if backward_batch_size else None
    for batch in track_progress(split_batches(documents), "Running held-out documents"):
        total += float(client.evaluate(Batch.from_documents(batch, client.device), scale).sum())
    return total / labels if labels else None


def compute_perplexity(loss: float | None) -> float | None:
    """Return `exp(loss)`, capped at the range of a float."""
    return None if loss is None else math.exp(min(loss, 700))
