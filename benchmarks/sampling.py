"""The verdict's error rates under the growing sample. See docs/results.md.

The looks, scores, gates, verdict and stopping rule are the product's. The attack is simulated, so that its leak is
known exactly. It gets each look's whole error rate and its controls always succeed, which favors both errors.
"""

import argparse

import numpy as np
from markdown_table import print_header, print_row

from splitaudit.audit.sampling import draw_looks
from splitaudit.capture.truth import GroundTruth
from splitaudit.corpus.documents import Document
from splitaudit.corpus.partition import Partitioner, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.results.schema import Measurements
from splitaudit.results.scores import CalibrationPoint, ChannelResult, Control
from splitaudit.scoring.reconstruction import TOKEN_METRICS, ReconstructionScorer, compute_positional_baseline
from splitaudit.scoring.thresholds import ERROR_RATE, Thresholds
from splitaudit.scoring.verdict import compute_verdict

MIN_LENGTH = 20
MAX_LENGTH = 1000
VOCABULARY_SIZE = 5000
TOPIC_COUNT = 10
VERDICTS = ("pass", "inconclusive", "fail")
BOILERPLATE = np.arange(100, 112)
LEAK_FRACTION = 0.02
LEAK_UNITS = {"independent": None, "2 points, in rows": "rows", "2 points, in documents": "documents"}


class TokenPartitioner(Partitioner):
    """Takes each record's tokens from `token_arrays`, instead of tokenizing its text."""

    def _tokenize_record(self, index):
        return Document(tuple(self.token_arrays[index].tolist()), document_id=index)


def draw_tokens(generator, length):
    """Zipf tokens, of which 30% depend on the document's topic, after the boilerplate."""
    tokens = generator.zipf(1.2, length) % VOCABULARY_SIZE
    topic_tokens = 200 + 50 * generator.integers(TOPIC_COUNT) + tokens % 50
    return np.concatenate([BOILERPLATE, np.where(generator.random(length) < 0.3, topic_tokens, tokens)])[:length]


def make_truth(tokens):
    mask = np.ones(len(tokens), bool)
    return GroundTruth(np.array(tokens), mask, mask, np.arange(len(tokens)))


def simulate_audit(seed, document_count, leak_unit):
    """Return the verdict and the number of looks. `leak_unit` is None, "rows" or "documents"."""
    generator = np.random.default_rng(seed)
    lengths = np.exp(generator.uniform(np.log(MIN_LENGTH), np.log(MAX_LENGTH), document_count)).astype(int)
    token_arrays = [draw_tokens(generator, length) for length in lengths]
    # Without a leak, the attack knows the boilerplate and otherwise guesses another text of the same distribution.
    guesses = [draw_tokens(generator, length) for length in lengths]
    if leak_unit:
        probability = LEAK_FRACTION / np.mean(np.concatenate(guesses) != np.concatenate(token_arrays))
        for guess, tokens in zip(guesses, token_arrays, strict=True):
            is_leaked = generator.random(len(tokens) if leak_unit == "rows" else 1) < probability
            np.copyto(guess, tokens, where=is_leaked)
    known_truths = [make_truth(draw_tokens(generator, length)) for length in lengths[:500]]
    positional_baseline = compute_positional_baseline(known_truths)
    texts = [Text("simulated")] * document_count
    partitioner = TokenPartitioner(texts, None, scan_corpus(texts, {}), SequenceFormat(MAX_LENGTH), seed)
    partitioner.token_arrays = token_arrays
    for look in draw_looks(partitioner, document_count=None, step_count=0, batch_size=1):
        documents = look.partition.held_out
        scorer = ReconstructionScorer(
            [make_truth(document.tokens) for document in documents], None, positional_baseline
        )
        thresholds = Thresholds(Thresholds.from_limits().limits, ERROR_RATE * look.error_rate_fraction)
        sample_guesses = [guesses[document.document_id] for document in documents]
        result = ChannelResult(
            status="measured",
            readings=[scorer.score_attack("probes", sample_guesses, thresholds)],
            controls=[Control(attack="probes", kind="positive", traffic="simulated", behaved=True)],
            calibration=[CalibrationPoint(attack="probes", coverage=1, effects={}, detected=TOKEN_METRICS)],
        )
        measurements = Measurements(channels={"forward": result}, findings=[], price=None)
        _, findings, verdict, _ = compute_verdict(measurements, {})
        if not look.needs_larger_sample(findings):
            break
    return verdict, look.index + 1


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=200)
    parser.add_argument("--documents", type=int, default=4000, help="The size of each simulated corpus.")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args(arguments)
    print_header("traffic", *VERDICTS, "median looks")
    seeds = range(options.first_seed, options.first_seed + options.audits)
    for label, leak_unit in LEAK_UNITS.items():
        results = [simulate_audit(seed, options.documents, leak_unit) for seed in seeds]
        verdicts, look_counts = zip(*results, strict=True)
        print_row(label, *map(verdicts.count, VERDICTS), f"{np.median(look_counts):g}")


if __name__ == "__main__":
    main()
