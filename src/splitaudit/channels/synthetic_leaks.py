"""Injecting a leak of a known size into real traffic, to show what an evaluator can detect."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import normalize

from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import GRADIENTS


@dataclass(frozen=True)
class SyntheticLeak:
    """`coverage` of the rows carry their token's codeword at `amplitude`. `rotating` rotates it for each frame."""

    coverage: float = 1.0
    amplitude: float = 1.0
    rotating: bool = False


# In ascending order of size. Of equal ones, that with a rotation is the harder to detect, and is the last resort.
DEFAULT_LEAKS = (
    SyntheticLeak(0.02),
    SyntheticLeak(0.1),
    SyntheticLeak(1, 0.2),
    SyntheticLeak(1),
    SyntheticLeak(1, 1, rotating=True),
)
PUBLISHED_LEAKS = (
    *(SyntheticLeak(coverage) for coverage in (0, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.3, 1)),
    *(SyntheticLeak(1, amplitude) for amplitude in (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)),
    *(SyntheticLeak(coverage, rotating=True) for coverage in (0.05, 0.25, 0.5, 1)),
)


def inject_codewords(
    sequences: Sequence[SequenceTensors], truths: Sequence[GroundTruth], leak: SyntheticLeak
) -> list[SequenceTensors]:
    """Return copies of `sequences` in which a fraction of the real rows is mixed with a random vector for its token.

    Row norms are preserved. The rows that one coverage selects are a subset of those that a larger one selects.
    """
    unique_tokens = np.unique(np.concatenate([truth.tokens for truth in truths]))
    planted_sequences = []
    with fork_seeded_rng("codewords"):
        widths = {name: rows.shape[1] for sequence in sequences for name, rows in sequence.messages.items()}
        codebooks = {name: normalize(torch.randn(len(unique_tokens), width)) for name, width in widths.items()}
        draws = [torch.rand(len(sequence)) for sequence in sequences]
        for sequence, truth, row_draws in zip(sequences, truths, draws, strict=True):
            leak_mask = (row_draws < leak.coverage) & torch.from_numpy(truth.real_rows)
            messages = {}
            for name, rows in sequence.messages.items():
                rows = rows.float()
                codewords = codebooks[name][np.searchsorted(unique_tokens, truth.tokens)]
                if leak.rotating:
                    codewords = _apply_random_rotation(codewords)
                background = (1 - leak.amplitude**2) ** 0.5 * normalize(rows, eps=1e-30)
                directions = normalize(background + leak.amplitude * codewords)
                norms = rows.norm(dim=-1, keepdim=True).clamp_min(1e-18)
                messages[name] = rows.where(~leak_mask[:, None], norms * directions)
            planted_sequences.append(SequenceTensors(messages, sequence.positions))
    return planted_sequences


def inject_structural_leak(
    sequences: Sequence[SequenceTensors], real_masks: Sequence[np.ndarray]
) -> list[SequenceTensors]:
    """Return copies of `sequences` with the decoy study's two faults: decoys repeat earlier rows, with no gradient.

    Args:
        real_masks: For each sequence, `[row_count]`, false at its decoys.
    """
    planted_sequences = []
    earlier_rows = None
    for index, (sequence, real_mask) in enumerate(zip(sequences, real_masks, strict=True)):
        is_real = torch.from_numpy(real_mask)[:, None]
        messages = {name: rows * is_real if name in GRADIENTS else rows for name, rows in sequence.messages.items()}
        if "activation" in messages and is_real.any():
            rows = messages["activation"].float()
            # A repeat is detectable only if the norms differ between rows, and clipping makes them equal.
            with fork_seeded_rng(index):
                scaled_rows = rows * (1 + torch.rand(len(rows), 1))
            if earlier_rows is None:
                earlier_rows = rows
            else:
                replayed_rows = earlier_rows[torch.arange(len(rows)) % len(earlier_rows)]
                messages["activation"] = scaled_rows.where(is_real, replayed_rows)
                earlier_rows = scaled_rows[real_mask]
        planted_sequences.append(SequenceTensors(messages, sequence.positions))
    return planted_sequences


def _apply_random_rotation(codewords: torch.Tensor) -> torch.Tensor:
    """Rotate `[row_count, width]` uniformly at random. The rotation is drawn only on the span of the rows."""
    coordinates = torch.linalg.qr(codewords.T).R
    basis, triangular = torch.linalg.qr(torch.randn(codewords.shape[1], len(coordinates)))
    return (basis * triangular.diagonal().sign() @ coordinates).T
