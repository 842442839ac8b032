"""Check every document for the declared secrets that the defenses of text leave in it. No attack is needed."""

from collections import Counter
from itertools import chain, groupby

import numpy as np

from splitaudit.common.progress import track_progress
from splitaudit.corpus.partition import Partitioner
from splitaudit.corpus.spans import Span
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.results.schema import SecretScan
from splitaudit.runtime.defended_batch import iter_text_runs


def scan_defended_texts(partitioner: Partitioner, defenses: DefensePipeline) -> dict[str, SecretScan]:
    """Return a result for each declared secret. The defenses get the same pieces of text as in a run."""
    corpus = partitioner.scan
    scans = {name: SecretScan(is_conclusive=defenses.span_replacer is not None) for name in corpus.secret_counts}
    seen_documents = set()
    indices = np.flatnonzero(sum(corpus.secret_counts.values())).tolist()
    for index in track_progress(indices, "Checking every document for secrets"):
        windows = partitioner.prepare_windows(index)
        runs = [run for window in windows for run in iter_text_runs(window, partitioner.tokenizer)]
        # Public runs are a chat template's, and keep two messages apart.
        groups = groupby(runs, lambda run: run[0])
        messages = [[text for _, text in group] for is_public, group in groups if not is_public]
        replaced_counts: Counter[str] = Counter()
        found_counts: Counter[str] = Counter()
        for text in chain(*messages):
            if spans := [(name, span) for name in scans for span in corpus.find_secrets(name, text)]:
                survival = _list_survival([span for _, span in spans], text, defenses)
                found_counts.update(name for name, _ in spans)
                replaced_counts.update(
                    name for (name, _), survives in zip(spans, survival, strict=True) if not survives
                )
        document_hash = hash(tuple(window.tokens for window in windows))
        for name, scan in scans.items():
            # A secret that two runs share reaches the defense in pieces, and counts as surviving.
            count = max(found_counts[name], sum(len(corpus.find_secrets(name, "".join(texts))) for texts in messages))
            if not partitioner.sequence_format.length:
                # So does one that the chat template or the tokenizer has rewritten.
                count = max(count, int(corpus.secret_counts[name][index]))
            scan.checked += count
            scan.survived += count - replaced_counts[name]
            scan.documents += count > 0 and document_hash not in seen_documents
        seen_documents.add(document_hash)
    return scans


def _list_survival(spans: list[Span], text: str, defenses: DefensePipeline) -> list[bool]:
    """Return whether each of the `spans` of `text` is sent: any letter or digit of it, if the defense can tell."""
    if not (replacer := defenses.span_replacer):
        defended_text = defenses.apply_to_text(text, SecureGenerator(b"secret scan"))
        return [text[start:end] in defended_text for start, end in spans]
    secret_indices = [{index for index in range(*span) if text[index].isalnum()} or {*range(*span)} for span in spans]
    remaining = set().union(*secret_indices)
    for span in replacer.iter_replaced_spans(text):
        remaining.difference_update(range(*span))
        if not remaining:
            break
    return [not indices.isdisjoint(remaining) for indices in secret_indices]
