"""Store the arrays behind each score, and score them again."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file, save
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.files import create_private_directory, write_file
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.results.schema import Measurements
from splitaudit.results.scores import Control, DistinguisherResult, ReconstructionResult
from splitaudit.scoring.distinguishers import compute_contrasts, evaluate_distinguisher
from splitaudit.scoring.reconstruction import OTHER_TOKENS, ReconstructionScorer
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats.ranks import LabeledScores

PREDICTIONS_DIRECTORY = Path("private") / "predictions"

ScoredItem = ReconstructionResult | DistinguisherResult | Control


class _PredictionIndex(BaseModel):
    """The content of index.json."""

    measurements: Measurements
    # The models whose tokenizer decodes the text.
    tokenizer: list[str]
    secrets: dict[str, str]
    # For each scored item in order, the name of each of its arrays in arrays.safetensors.
    sheets: list[dict[str, str]]


def save_predictions(
    run_directory: Path, measurements: Measurements, model_names: list[str], secret_patterns: dict[str, str]
) -> None:
    """Arrays are named by their content, so a truth that many results share is stored once."""
    arrays: dict[str, np.ndarray] = {}
    array_names = []
    for item in _iter_scored_items(measurements):
        names = {}
        for key, values in item.sheet.items():
            array = np.ascontiguousarray(values)
            names[key] = hashlib.sha256(array.dtype.str.encode() + array.tobytes()).hexdigest()[:24]
            arrays[names[key]] = array
        array_names.append(names)
    index = _PredictionIndex(
        measurements=measurements, tokenizer=model_names, secrets=secret_patterns, sheets=array_names
    )
    directory = create_private_directory(run_directory / PREDICTIONS_DIRECTORY)
    write_file(directory / "arrays.safetensors", save(arrays))
    write_file(directory / "index.json", index.model_dump_json())


def rescore_predictions(run_directory: Path, limits: dict[str, float]) -> Measurements:
    """Return the stored measurements, with every score computed again from its arrays."""
    directory = run_directory / PREDICTIONS_DIRECTORY
    index = _PredictionIndex.model_validate_json((directory / "index.json").read_bytes())
    arrays = load_file(directory / "arrays.safetensors")
    tokenizer = load_tokenizer(*index.tokenizer) if index.tokenizer else None
    for item, names in zip(_iter_scored_items(index.measurements), index.sheets, strict=False):
        _rescore_item(item, {key: arrays[name] for key, name in names.items()}, limits, tokenizer, index.secrets)
    return index.measurements


def _rescore_item(
    item: ScoredItem,
    arrays: dict[str, np.ndarray],
    limits: dict[str, float],
    tokenizer: Tokenizer | None,
    secret_patterns: dict[str, str],
) -> None:
    """Replace the scores of `item` in place."""
    thresholds = Thresholds(limits, float(arrays.pop("tail")[0]))
    result: ReconstructionResult | DistinguisherResult | None
    if "guesses" in arrays:
        scorer = ReconstructionScorer.from_arrays(arrays, tokenizer, secret_patterns)
        result = scorer.score_attack("", [arrays["guesses"]], thresholds)
    else:
        result = evaluate_distinguisher("", "", LabeledScores(**arrays), getattr(item, "metric", "auc"), thresholds)
    if isinstance(item, Control) and result:
        control = Control.from_result(item.attack, item.kind, item.traffic, result)
        item.tokens = control.tokens
        item.auc = control.auc
        item.behaved &= control.behaved
    elif isinstance(item, ReconstructionResult) and isinstance(result, ReconstructionResult):
        # Format version 1 has no `OTHER_TOKENS`.
        if OTHER_TOKENS not in item.recovered:
            result.recovered.pop(OTHER_TOKENS, None)
        item.recovered = result.recovered
        item.secret_hits = result.secret_hits
        item.contrasts = (
            compute_contrasts(arrays["gains"], arrays["gain_cluster"], thresholds) if "gains" in arrays else {}
        )
    elif isinstance(item, DistinguisherResult) and isinstance(result, DistinguisherResult):
        item.auc = result.auc
        item.gate = result.gate


def _iter_scored_items(measurements: Measurements) -> Iterator[ScoredItem]:
    for result in measurements.channels.values():
        yield from result.readings
        yield from result.separations
        yield from result.controls
