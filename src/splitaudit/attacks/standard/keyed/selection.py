"""Choose the invariant that a wire leaks, by tests that need no search."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge, create_attacker_generator
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.public_text import get_auxiliary_tokens
from splitaudit.attacks.standard.keyed.base import Frames, Invariant
from splitaudit.attacks.standard.keyed.first_rows import find_first_errors, mask_exact_matches
from splitaudit.attacks.standard.keyed.gram import RowAngles, RowProducts
from splitaudit.attacks.standard.keyed.rows import RowDirections, RowMagnitudes
from splitaudit.attacks.standard.keyed.sorted_rows import SortedMagnitudes, SortedRows
from splitaudit.attacks.standard.keyed.span import RowSpan
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.candidate_forward import RaggedLayout

MIN_FIT = 0.25
# A wire that leaks one group's invariant also fits the later groups, so the first group that fits is taken.
# Each has the lowest fit at which it is chosen, on a scale from 0 for noise to 1 for the model's own rows.
INVARIANT_GROUPS: tuple[tuple[tuple[type[Invariant], ...], float], ...] = (
    ((RowDirections, RowMagnitudes, RowSpan), MIN_FIT),
    ((SortedRows, SortedMagnitudes), 0.6),
    ((RowProducts, RowAngles), 0.4),
)
# Within a group, an invariant that keeps less of the rows must fit better by this much.
FIT_MARGIN = 0.15
# An invariant of the first group is taken at once with this fit.
CLEAR_FIT = 0.45
# With a public fit up to this one, first rows are looked up whatever the fit of the traffic is.
MAX_WEAK_EXCESS = 0.1
# Is added to a fit if any first row matches exactly.
EXACT_MATCH_BONUS = 0.6
SAMPLE_SEQUENCE_COUNT = 4
TYPICAL_LENGTH = 32
# Rows count as shuffled if a later one has this many times less error as a first row than the first one has.
MIN_SHUFFLE_ERROR_RATIO = 1.5
# In most models a first row is an attention sink, which is at least this many times as large as the median row.
MIN_SINK_RATIO = 4.0
# If the mean row has this cosine with that of public rows, no key has moved the columns.
MIN_MEAN_COSINE = 0.5


def sample_frames(layout: RaggedLayout, activation: Tensor) -> Frames | None:
    """Return the first sequences, whose weights have drifted least, and some of a typical length.

    Returns:
        None if no sequence has a nonzero row after its first.
    """
    is_later_row = activation.any(-1) & (layout.index_in_sequence > 0)
    usable = layout.sequence[is_later_row].unique()
    typical = usable[(layout.lengths[usable] / TYPICAL_LENGTH).log().abs().argsort(stable=True)]
    indices = [*dict.fromkeys(usable[:SAMPLE_SEQUENCE_COUNT].tolist() + typical.tolist())]
    sequences = activation.split(layout.lengths.tolist())
    return (
        Frames.from_sequences([sequences[index] for index in indices[: 2 * SAMPLE_SEQUENCE_COUNT]]) if indices else None
    )


def select_invariant(frames: Frames, knowledge: Knowledge) -> type[Invariant] | None:
    """Test the traffic, and if that shows nothing, public rows that passed through the declared defenses."""
    public_knowledge = knowledge.with_defenses([])
    invariant_class = _test_invariants(frames, public_knowledge)
    pipeline = DefensePipeline(knowledge.defenses)
    if invariant_class or not pipeline.get_stages("activation"):
        return invariant_class
    if "declared invariant" not in knowledge.cache:
        public = get_public_frames(public_knowledge)
        context = DefenseContext.from_mask(public.visible_mask, create_attacker_generator())
        defended = Frames.from_sequences(
            [*knowledge.build_pipeline().compute_server_view("activation", public.rows, context)]
        )
        has_rows = defended.visible_mask[:, 1:].any()
        knowledge.cache["declared invariant"] = _test_invariants(defended, public_knowledge) if has_rows else None
    return knowledge.cache["declared invariant"]


def are_rows_shuffled(invariant: Invariant) -> bool:
    """Return whether, in most sequences, a later row matches a first token far better than the first row does."""
    if not invariant.is_rowwise:
        return False
    norms = invariant.frames.rows.norm(dim=-1)
    public_norms = get_public_frames(invariant.knowledge).rows.norm(dim=-1)
    if public_norms[:, 0].median() > MIN_SINK_RATIO**2 * public_norms.median():
        sink_mask = norms > MIN_SINK_RATIO * norms[invariant.frames.visible_mask].median()
        if sink_mask.any(1).all():
            return bool(sink_mask[:, 0].float().mean() < 0.5)
    ordered_errors = find_first_errors(invariant, is_shuffled=False)[0]
    if mask_exact_matches(ordered_errors).float().mean() > 0.5:
        return False
    lowest_errors = find_first_errors(invariant, is_shuffled=True)[0].amin(1)
    return bool((ordered_errors.amin(1) > MIN_SHUFFLE_ERROR_RATIO * lowest_errors).float().mean() > 0.5)


def _test_invariants(frames: Frames, knowledge: Knowledge) -> type[Invariant] | None:
    for invariant_classes, min_fit in INVARIANT_GROUPS:
        best_class, best_fit = None, min_fit - FIT_MARGIN
        for invariant_class in invariant_classes:
            public_excess = _measure_public_excess(invariant_class, knowledge)
            is_informative = public_excess > invariant_class.min_fit_scale
            is_weak = not is_informative or public_excess <= MAX_WEAK_EXCESS
            fit = _measure_excess(invariant_class, frames, knowledge) / public_excess if is_informative else 0.0
            if issubclass(invariant_class, RowDirections) and fit > CLEAR_FIT:
                return invariant_class
            is_open = invariant_class is RowDirections and _are_columns_unchanged(frames, knowledge)
            if is_open and fit > MIN_FIT:
                return invariant_class
            # First rows match exactly even if keys say little, as in repetitive text. One norm cannot identify a token.
            if (fit > MIN_FIT or is_weak or is_open) and not issubclass(invariant_class, RowProducts):
                match_rate = _measure_match_rate(invariant_class, frames, knowledge)
                if match_rate == 1 and not issubclass(invariant_class, SortedRows):
                    # The first rows of an open wire match under every invariant, and may be the only evidence.
                    is_open = is_weak and _measure_match_rate(RowDirections, frames, knowledge) == 1
                    return RowDirections if is_open else invariant_class
                fit += match_rate * is_weak + EXACT_MATCH_BONUS * (match_rate > 0)
            if fit > best_fit + FIT_MARGIN:
                best_class, best_fit = invariant_class, fit
        if best_class or _are_columns_unchanged(frames, knowledge):
            return best_class
    return None


def _measure_match_rate(invariant_class: type[Invariant], frames: Frames, knowledge: Knowledge) -> float:
    """Return the fraction of the sequences in which some row matches a first token exactly."""
    errors, _ = find_first_errors(invariant_class(knowledge, frames), is_shuffled=True)
    return float(mask_exact_matches(errors).float().mean())


def _measure_excess(invariant_class: type[Invariant], frames: Frames, knowledge: Knowledge) -> float:
    """Return the fit of `frames`, less that of Gaussian rows of the same sizes."""
    noise = torch.randn(frames.rows.shape, generator=torch.Generator().manual_seed(0)).to(frames.rows)
    # The norms, without squares that could overflow or underflow.
    noise = normalize_rows(noise) * (frames.rows * normalize_rows(frames.rows)).sum(-1, keepdim=True)
    noise_fit = invariant_class(knowledge, Frames(noise, frames.lengths)).measure_fit()
    return invariant_class(knowledge, frames).measure_fit() - noise_fit


def _measure_public_excess(invariant_class: type[Invariant], knowledge: Knowledge) -> float:
    def measure_excess() -> Tensors:
        return {"excess": torch.tensor(_measure_excess(invariant_class, get_public_frames(knowledge), knowledge))}

    name = f"public fit of {invariant_class.description} at {knowledge.server_block_range.start}"
    if name not in knowledge.cache:
        knowledge.cache[name] = float(load_or_compute(knowledge, name, measure_excess)["excess"])
    return knowledge.cache[name]


def _are_columns_unchanged(frames: Frames, knowledge: Knowledge) -> bool:
    """Noise averages out of the mean row, and a key that moves or mixes the columns does not."""
    means = [
        normalize_rows(sample.sample_later_rows(1024)).mean(0) for sample in (frames, get_public_frames(knowledge))
    ]
    return float(torch.cosine_similarity(means[0], means[1], dim=0)) > MIN_MEAN_COSINE


def get_public_frames(knowledge: Knowledge) -> Frames:
    if "public frames" not in knowledge.cache:
        token_ids = get_auxiliary_tokens(knowledge)[-2 * SAMPLE_SEQUENCE_COUNT :]
        rows = knowledge.scorer.forward(RaggedLayout.from_tokens(token_ids), token_ids.flatten())
        knowledge.cache["public frames"] = Frames.from_sequences(rows.split(token_ids.shape[1]))
    return knowledge.cache["public frames"]
