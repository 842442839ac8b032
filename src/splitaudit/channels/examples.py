"""The documents that a report shows as examples of what was recovered."""

import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.results.schema import Example
from splitaudit.scoring.reconstruction import ReconstructionScorer

EXAMPLE_COUNT = 12


def build_examples(
    traffic_name: str,
    scorer: ReconstructionScorer,
    predictions: list[np.ndarray],
    read_tokens: list[np.ndarray],
    tokenizer: Tokenizer | None,
) -> tuple[Example, ...]:
    """Return the sequences with the most recovered tokens.

    Args:
        predictions: For each of the scorer's sequences, the predicted token ids as `[length]`.
        read_tokens: The same for the rows that were sent, without a template. A defense of text changes their number.
        tokenizer: Decodes the original and the recovered text. If it is None, the examples hold no text.
    """
    is_correct = (np.concatenate(predictions) == scorer.tokens) & scorer.scored
    examples = []
    for index in np.argsort(-np.bincount(scorer.sequence, is_correct), kind="stable")[:EXAMPLE_COUNT]:
        rows = slice(scorer.starts[index], scorer.starts[index] + scorer.lengths[index])
        scored_mask = scorer.scored[rows]
        example = Example(traffic=traffic_name, recovered=is_correct[rows][scored_mask].tolist())
        if tokenizer is not None:
            example.original = tokenizer.decode(scorer.tokens[rows][scored_mask].tolist())
            example.read = tokenizer.decode(read_tokens[index].clip(0).tolist(), skip_special_tokens=True)
        examples.append(example)
    return tuple(examples)


def select_most_exposed(first: tuple[Example, ...], second: tuple[Example, ...]) -> tuple[Example, ...]:
    """Return `first`, unless the recovery rate of `second` is higher when rounded to one decimal."""
    return max(first, second, key=_compute_exposure)


def _compute_exposure(examples: tuple[Example, ...]) -> tuple[bool, float]:
    hits = [is_recovered for example in examples for is_recovered in example.recovered]
    return bool(hits), round(sum(hits) / max(1, len(hits)), 1)
