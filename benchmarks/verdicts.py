"""Measure the verdict's error rates, by audits of simulated captures whose leak is known. See docs/results.md."""

import argparse
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import splitaudit
from splitaudit.channels import probing

LENGTH = 8
WIDTH = 8
VOCABULARY_SIZE = 200
TOPIC_COUNT = 10
LEAK_FRACTION = 0.02
# These need a model, a running system, or a message that these captures do not have.
WAIVERS = dict.fromkeys(("gradient", "joint", "response", "server_state", "active"), "Not simulated.")


def draw_tokens(generator, document_count, is_correlated):
    """Return `[document_count, LENGTH]` Zipf-distributed token ids.

    If `is_correlated`, each document has a topic, all share their first two tokens, and half are duplicates.
    """
    tokens = generator.zipf(1.2, (document_count, LENGTH)) % VOCABULARY_SIZE
    if not is_correlated:
        return tokens
    topic_tokens = generator.integers(TOPIC_COUNT, size=(document_count, 1)) * 7 + tokens % 7
    tokens = np.where(generator.random(tokens.shape) < 0.6, topic_tokens, tokens)
    tokens[:, :2] = [3, 5]
    is_original = generator.random((document_count, 1)) < 0.5
    return np.where(is_original, tokens, tokens[generator.integers(20, size=document_count)])


def plant_leak(generator, rows, tokens, leak_unit):
    """Replace some of `rows` by their token's codeword, in single "rows" or in whole "documents"."""
    # A blind guess already gets the most frequent token, so slightly more rows than LEAK_FRACTION are needed.
    fraction = LEAK_FRACTION / (1 - np.bincount(tokens.ravel()).max() / tokens.size)
    shape = tokens.shape if leak_unit == "rows" else (len(tokens), 1)
    is_leaked = generator.permutation(np.prod(shape)).reshape(shape) < fraction * np.prod(shape)
    codewords = 4 * generator.normal(size=(VOCABULARY_SIZE, WIDTH))
    return np.where(is_leaked[..., None], codewords[tokens], rows)


def audit_simulated_capture(seed, documents, hard=False, leak=None, trained=True):
    """Audit a simulated capture, and return the report.

    Args:
        documents: The number of documents.
        hard: Whether the documents are correlated, as `draw_tokens` describes.
        leak: None, or the unit in which 2 points of the tokens leak: "rows" or "documents".
        trained: False omits the trained probes and `membership`, which is much faster and makes a pass more likely.
    """
    generator = np.random.default_rng(seed)
    tokens = draw_tokens(generator, documents, hard)
    rows = generator.normal(size=(documents, LENGTH, WIDTH))
    if leak:
        rows = plant_leak(generator, rows, tokens, leak)
    waivers = dict(WAIVERS)
    if not hard:
        waivers["history"] = "No repeats."
    with TemporaryDirectory() as directory, ExitStack() as stack:
        if not trained:
            waivers["membership"] = "Omitted."
            for probes in (probing.QUICK_SUITE.probes, probing.CALIBRATION_PROBES):
                stack.enter_context(patch.dict(probes, probing.CLOSED_FORM_PROBES, clear=True))
        with splitaudit.record(Path(directory, "capture")) as capture:
            capture.add(activation=rows.astype(np.float32), input_ids=tokens)
        return splitaudit.audit(capture=capture.path, waive=waivers)


CASES = {
    "independent": lambda seed, options: audit_simulated_capture(seed, options.documents),
    "independent-hard": lambda seed, options: audit_simulated_capture(seed, options.documents, hard=True),
    "two-points": lambda seed, options: audit_simulated_capture(
        seed, options.large_documents, leak="documents" if seed % 2 else "rows", trained=False
    ),
    "independent-large": lambda seed, options: audit_simulated_capture(seed, options.large_documents, trained=False),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", default=[*CASES], choices=[*CASES])
    parser.add_argument("--documents", type=int, default=200, help="for the first two cases")
    parser.add_argument("--large-documents", type=int, default=5000, help="for the last two cases")
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + options.audits)
    print("| traffic | pass | inconclusive | fail |\n| --- | --- | --- | --- |")
    for name in options.cases:
        counts = Counter(CASES[name](seed, options).verdict for seed in seeds)
        print(f"| {name} | {counts['pass']} | {counts['inconclusive']} | {counts['fail']} |", flush=True)


if __name__ == "__main__":
    main()
