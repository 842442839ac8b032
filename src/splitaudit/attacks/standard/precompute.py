"""Indexes and maps that are fitted to the public model, with no traffic. They are cached and seeded by name."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from splitaudit import defenses
from splitaudit.attacks.base import Knowledge, create_attacker_generator
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix, normalize_rows, normalize_trace
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.gradient_maps import GradientMaps, fit_gradient_maps
from splitaudit.attacks.standard.public_statistics import (
    collect_context_statistics,
    collect_first_token_statistics,
    collect_gradient_statistics,
    collect_second_row_statistics,
)
from splitaudit.attacks.standard.settings import STATISTICS_SETTINGS
from splitaudit.attacks.standard.token_index import WhitenedTokenIndex, build_table_index, fit_token_index
from splitaudit.common.files import hash_file_metadata
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import Message
from splitaudit.config.registry import list_input_files
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.spec import are_builtin_specs

LOOKUP_SAMPLE_SIZE = 64

StatisticsFunction = Callable[[Knowledge], Tensors]


def get_context_index(knowledge: Knowledge) -> WhitenedTokenIndex:
    """Return the index of the activations of tokens that are not first in their sequence."""

    def fit_statistics(statistics: Tensors) -> WhitenedTokenIndex:
        later_mask, embeddings = statistics["later"], knowledge.embeddings
        # Any row may turn into an attention sink, and take on the huge direction that first rows have.
        sink = normalize_rows(statistics["rows"][~later_mask]).mean(0)
        rows = _apply_defenses(knowledge, "activation", statistics["rows"])
        nuisance = normalize_trace(statistics["drift"]) + STATISTICS_SETTINGS.sink_variance * torch.outer(sink, sink)
        return fit_token_index(
            statistics["rows"][later_mask], rows[later_mask], statistics["tokens"][later_mask], embeddings, nuisance
        )

    return _get_index(
        knowledge, f"later rows at {knowledge.server_block_range.start}", collect_context_statistics, fit_statistics
    )


def get_adjacency_model(knowledge: Knowledge) -> Tensors:
    """Return the canonical directions in which a row `before` and the one `after` it agree, and their correlations `r`.

    `second` is the direction that marks a sequence's second row.
    """

    def fit_statistics(statistics: Tensors) -> Tensors:
        rows = normalize_rows(_apply_defenses(knowledge, "activation", statistics["rows"])).flatten(0, 1)
        later_mask = statistics["later"].flatten()
        rows = rows - rows[later_mask].mean(0)
        moment = compute_second_moment(rows[later_mask])
        whitening = compute_whitening_matrix(moment + normalize_trace(statistics["drift"]) * moment.trace() / 3)
        whitened, pairs = rows @ whitening, later_mask & later_mask.roll(1)
        before, correlations, after = torch.linalg.svd(whitened.roll(1, 0)[pairs].T @ whitened[pairs] / pairs.sum())
        chance = 0.6 * (len(moment) / pairs.sum()).sqrt()
        second = whitening @ whitened[later_mask & ~later_mask.roll(1)].mean(0)
        correlations = (correlations - chance).clamp(0, 0.9)
        return {"before": whitening @ before, "after": whitening @ after.T, "r": correlations, "second": second}

    return _get_fitted_tensors(
        knowledge,
        f"later rows at {knowledge.server_block_range.start}",
        collect_context_statistics,
        fit_statistics,
        "neighbors in ",
    )


def get_low_variance_subspace(knowledge: Knowledge) -> tuple[Tensor, float]:
    """Return the quarter of the directions that later rows use least, and their energy there relative to uniform."""

    def fit_statistics(statistics: Tensors) -> Tensors:
        training_rows, validation_rows = normalize_rows(statistics["rows"][statistics["later"]]).chunk(2)
        directions = torch.linalg.eigh(compute_second_moment(training_rows)).eigenvectors[
            :, : training_rows.shape[1] // 4
        ]
        return {
            "directions": directions,
            "usual": (validation_rows @ directions).square().mean(-1).median() * len(directions),
        }

    results = _get_fitted_tensors(
        knowledge,
        f"later rows at {knowledge.server_block_range.start}",
        collect_context_statistics,
        fit_statistics,
        "quiet ",
    )
    return results["directions"], float(results["usual"])


def get_resemblance_form(knowledge: Knowledge) -> tuple[Tensor, float]:
    """Return a quadratic form that gives a unit row's z-score against isotropic noise, and its value on public rows.

    It is built on the root of their second moment, so that it does not rest on their mean alone.
    """

    def fit_statistics(statistics: Tensors) -> Tensors:
        rows = normalize_rows(statistics["rows"]).flatten(0, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(compute_second_moment(rows[::2]))
        weights = eigenvalues.relu().sqrt()
        weights = normalize_rows(weights - weights.mean()) * len(weights) / 2**0.5
        form = (eigenvectors * weights) @ eigenvectors.T
        return {"form": form, "usual": (rows[1::2] @ form * rows[1::2]).sum(-1).quantile(0.1)}

    study = f"later rows at {knowledge.server_block_range.start}"
    fitted = _get_fitted_tensors(
        knowledge.with_defenses([]), study, collect_context_statistics, fit_statistics, "resemblance to "
    )
    return fitted["form"], float(fitted["usual"])


def get_first_token_index(knowledge: Knowledge) -> WhitenedTokenIndex:
    """Return the index of the activations of first tokens."""

    def fit_statistics(statistics: Tensors) -> WhitenedTokenIndex:
        table = statistics["table"]
        sample = table[torch.randint(len(table), (6 * table.shape[1], 1))]
        noise = normalize_rows(_apply_defenses(knowledge, "activation", sample)) - normalize_rows(sample)
        return build_table_index(table, statistics["drift"], compute_second_moment(noise[:, 0]))

    return _get_index(
        knowledge,
        f"first rows at {knowledge.server_block_range.start}",
        collect_first_token_statistics,
        fit_statistics,
    )


def measure_first_lookup_accuracy(knowledge: Knowledge) -> float:
    """Return the fraction of random first tokens that their index finds after the declared defenses."""
    if not knowledge.defenses:
        return 1.0

    def fit_statistics(statistics: Tensors) -> Tensors:
        index, table = get_first_token_index(knowledge), statistics["table"]
        token_ids = torch.randint(len(table), (LOOKUP_SAMPLE_SIZE, 1)).to(table.device)
        projections = index.project_rows(_apply_defenses(knowledge, "activation", table[token_ids])[:, 0])
        return {"accuracy": (find_nearest_tokens(projections, index.keys, 1) == token_ids).float().mean()}

    study = f"first rows at {knowledge.server_block_range.start}"
    fitted = _get_fitted_tensors(knowledge, study, collect_first_token_statistics, fit_statistics, "accuracy of ")
    return float(fitted["accuracy"])


def fit_on_public_rows(knowledge: Knowledge, name: str, fit: Callable[[Tensor, Tensor], Tensors]) -> Tensors:
    """Return the cached result of `fit`, which gets undefended `[row_count, hidden_size]` later rows and their ids."""

    def fit_statistics(statistics: Tensors) -> Tensors:
        return fit(statistics["rows"][statistics["later"]].float(), statistics["tokens"][statistics["later"]])

    study = f"later rows at {knowledge.server_block_range.start}"
    return _get_fitted_tensors(knowledge.with_defenses([]), study, collect_context_statistics, fit_statistics, name)


def get_public_sequences(knowledge: Knowledge) -> tuple[Tensor, Tensor]:
    """Return `[sequence_count, length]` public token ids, and their undefended rows."""
    study = f"later rows at {knowledge.server_block_range.start}"
    statistics = _collect_once(knowledge, study, collect_context_statistics)
    is_start = ~statistics["later"][:, 0]
    return statistics["tokens"][is_start], statistics["rows"][is_start]


def get_first_rows(knowledge: Knowledge) -> Tensor:
    """Return `[vocabulary_size, hidden_size]`: each token's activation as the first of a sequence."""
    study = f"first rows at {knowledge.server_block_range.start}"
    return _collect_once(knowledge, study, collect_first_token_statistics)["table"]


def get_second_row_index(knowledge: Knowledge) -> WhitenedTokenIndex:
    """Return the index of how a second row depends on the first token."""

    def fit_statistics(statistics: Tensors) -> WhitenedTokenIndex:
        clean, rows = (
            normalize_rows(statistics["rows"]),
            normalize_rows(_apply_defenses(knowledge, "activation", statistics["rows"])),
        )
        rows = rows / (rows * clean).sum(-1).mean().clamp_min(1e-6)
        base, embeddings = clean.mean(1, keepdim=True), knowledge.embeddings
        return fit_token_index(
            (clean - base).flatten(0, 1), (rows - base).flatten(0, 1), statistics["tokens"].flatten(), embeddings
        )

    return _get_index(
        knowledge, f"echo at {knowledge.server_block_range.start}", collect_second_row_statistics, fit_statistics
    )


def get_gradient_maps(knowledge: Knowledge, message: Message) -> GradientMaps:
    """Return the maps from a label to its gradient row. A row's label is the *next* token."""

    def fit_statistics(statistics: Tensors) -> Tensors:
        parts = []
        for prefix in ("first", "later"):
            rows, errors = statistics[f"{prefix} rows"], statistics[f"{prefix} errors"]
            parts.append(
                (rows.flatten(0, 1), _apply_defenses(knowledge, message, rows).flatten(0, 1), errors.flatten(0, 1))
            )
        return vars(fit_gradient_maps(parts, knowledge.model.get_output_embeddings().weight))

    name = f"{message} maps at {knowledge.server_block_range}"
    return GradientMaps(
        **_get_fitted_tensors(
            knowledge, name, lambda knowledge: collect_gradient_statistics(knowledge, message), fit_statistics
        )
    )


def _get_index(
    knowledge: Knowledge,
    name: str,
    collect_statistics: StatisticsFunction,
    fit_statistics: Callable[[Tensors], WhitenedTokenIndex],
) -> WhitenedTokenIndex:
    return WhitenedTokenIndex(
        **_get_fitted_tensors(knowledge, name, collect_statistics, lambda statistics: vars(fit_statistics(statistics)))
    )


def _get_fitted_tensors(
    knowledge: Knowledge,
    name: str,
    collect_statistics: StatisticsFunction,
    fit_statistics: Callable[[Tensors], Tensors],
    prefix: str = "",
) -> Tensors:
    """Collecting the statistics is the slow part. It is shared by every defense and every `prefix` of a fit."""

    def compute_tensors() -> Tensors:
        statistics = _collect_once(knowledge, name, collect_statistics)
        with fork_seeded_rng(name, "fit"), torch.no_grad():
            return fit_statistics(statistics)

    if prefix + name not in knowledge.cache:
        signature = _compute_defense_signature(knowledge)
        knowledge.cache[prefix + name] = (
            compute_tensors()
            if signature is None
            else load_or_compute(knowledge, prefix + name + signature, compute_tensors)
        )
    return knowledge.cache[prefix + name]


def _compute_defense_signature(knowledge: Knowledge) -> str | None:
    """Identify the declared defenses in the disk cache. None unless their specs and built-in code determine them."""
    specs = list(knowledge.defenses)
    if knowledge.defense_state or not are_builtin_specs(specs) or list_input_files(specs):
        return None
    source_files = sorted(Path(defenses.__file__).parent.glob("*.py"))
    return f" after {specs} {hash_file_metadata(source_files)}" if specs else ""


def _collect_once(knowledge: Knowledge, name: str, collect_statistics: StatisticsFunction) -> Tensors:
    with fork_seeded_rng(name), torch.no_grad():
        return load_or_compute(knowledge, f"study of {name}", lambda: collect_statistics(knowledge))


def _apply_defenses(knowledge: Knowledge, message: Message, frames: Tensor) -> Tensor:
    """Apply the declared defenses to public `[batch_size, row_count, width]` rows, so that a fit learns their noise."""
    pipeline, generator = knowledge.build_pipeline(), create_attacker_generator()
    pipeline.stages = [stage for stage in pipeline.stages if not stage.has_secret_key]
    if not pipeline.get_stages(message):
        return frames
    mask = torch.ones(frames.shape[:2], dtype=torch.bool, device=frames.device)
    return pipeline.compute_server_view(message, frames.float(), DefenseContext.from_mask(mask, generator))
