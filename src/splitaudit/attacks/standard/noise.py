"""Recognize noise by its energy in the directions that the model's own rows hardly use."""

import math

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.standard.likelihood import compute_chance_cosine
from splitaudit.attacks.standard.precompute import get_low_variance_subspace, get_resemblance_form
from splitaudit.attacks.standard.settings import AdaptationSettings
from splitaudit.models.candidate_forward import RaggedLayout


def estimate_noise(rows: Tensor, knowledge: Knowledge, settings: AdaptationSettings) -> float:
    """Return the noise in `[row_count, hidden_size]` rows relative to their RMS, as a power of sqrt(2), or 0."""
    directions, baseline_energy = get_low_variance_subspace(knowledge)
    if not len(rows) or baseline_energy > settings.max_baseline_energy:
        return 0.0
    energy = float(torch.median((normalize_rows(rows) @ directions).square().mean(-1))) * rows.shape[1]
    noise_fraction = min(max((energy - baseline_energy) / (1 - baseline_energy), 0), 0.999)
    sigma = min(math.sqrt(noise_fraction / (1 - noise_fraction)), settings.max_noise_sigma)
    return round(2 ** (round(2 * math.log2(sigma)) / 2), 2) if sigma >= settings.min_noise_sigma else 0.0


def find_pure_noise(layout: RaggedLayout, rows: Tensor, knowledge: Knowledge, settings: AdaptationSettings) -> Tensor:
    """Return the `[sequence_count]` mask of the sequences whose `[row_count, hidden_size]` rows are all isotropic.

    It is all false for a model whose rows could be readable and still look isotropic, such as a narrow one.
    """
    form, usual_z_score = get_resemblance_form(knowledge)
    # A row with a smaller fraction of signal is nearer to some unrelated key than to its own.
    readable_fraction = compute_chance_cosine(form[:1].expand(knowledge.scorer.vocabulary_size, -1)) ** 2
    if usual_z_score * readable_fraction < settings.min_readable_z_score:
        return torch.zeros_like(layout.lengths, dtype=torch.bool)
    directions = normalize_rows(rows)
    z_scores = (directions @ form * directions).sum(-1)
    has_unusual_row = layout.sequence.bincount((z_scores.abs() > settings.min_row_z_score).float()) > 0
    sequence_z_scores = layout.sequence.bincount(z_scores) / layout.lengths.sqrt()
    return ~has_unusual_row & (sequence_z_scores.abs() < settings.min_sequence_z_score)
