"""Finding names, addresses, numbers and keys in text, for `pseudonymize`. Nothing here uses the network."""

from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import regex
from presidio_analyzer import EntityRecognizer, Pattern, PatternRecognizer
from presidio_analyzer.predefined_recognizers import EmailRecognizer, IbanRecognizer, IpRecognizer, PhoneRecognizer
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

from splitaudit.common.errors import InputError, get_first_line, make_unknown_name_error
from splitaudit.models.loading import suppress_library_logging

MAX_RULE_FILE_BYTES = 2**24
CACHED_TEXT_COUNT = 256
# The tokens that consecutive windows of a long text share.
WINDOW_OVERLAP = 32
WORD = regex.compile(r"[\w\p{M}]+(?:(?:-|['’](?!s\b))[\w\p{M}]+)*")
# Presidio's own recognizers of these reject a mistyped number, which still gives most of the secret away.
_EXPRESSIONS = {
    "CREDIT_CARD": r"\d(?:[ -]?\d){11,18}",
    "NUMBER": r"\+?\(?\d(?:[ ().\u00a0-]{0,2}\d){8,}(?:x\d+)?",
    "KEY": r"(?a)\b(?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]{20,}",
}


class Entity(NamedTuple):
    start: int
    end: int
    kind: str


class EntityDetector:
    """Presidio's pattern recognizers, the user's rules, and a token classifier.

    Args:
        model_name: A Hugging Face model for named-entity recognition, or None for patterns alone.
        labels: The model's entity labels that count.
        patterns_path: A file with one regular expression on each line.
        words_path: A file with one word or phrase on each line.

    Raises:
        InputError: A file or the model cannot be used.
    """

    def __init__(
        self, model_name: str | None, labels: Collection[str], patterns_path: str | None, words_path: str | None
    ) -> None:
        self._model_name = model_name
        self._labels = labels
        expressions = [*_EXPRESSIONS.items(), *(("PATTERN", line) for line in _read_patterns(patterns_path))]
        self._recognizers: list[EntityRecognizer] = [
            # `EmailRecognizer` downloads the list of public suffixes, and rejects an internal domain.
            PatternRecognizer("EMAIL_ADDRESS", patterns=EmailRecognizer.PATTERNS),
            IbanRecognizer(),
            IpRecognizer(),
            *(PatternRecognizer(kind, patterns=[Pattern(kind, expression, 1)]) for kind, expression in expressions),
        ]
        if words := _read_lines(words_path):
            self._recognizers.append(PatternRecognizer("WORD", deny_list=sorted(words, key=len, reverse=True)))
        self._recognizers.append(PhoneRecognizer())
        # A system prompt recurs in every chat, and an audit sends some documents several times.
        self._list_named_entities = lru_cache(CACHED_TEXT_COUNT)(lambda text: [*self._iter_named_entities(text)])

    def iter_entities(self, text: str) -> Iterator[Entity]:
        """Yield the matches, which may overlap. The model is the slow part, and runs only if all are consumed."""
        for recognizer in self._recognizers:
            for result in recognizer.analyze(text, recognizer.supported_entities, None):
                yield Entity(result.start, result.end, result.entity_type)
        if self._model_name and text.strip():
            yield from self._list_named_entities(text)

    def _iter_named_entities(self, text: str) -> Iterator[Entity]:
        classifier = _load_classifier(self._model_name)
        known_labels = {regex.sub("^[BI]-", "", label) for label in classifier.model.config.id2label.values()} - {"O"}
        for label in set(self._labels) - known_labels:
            raise make_unknown_name_error(f"label of {self._model_name} named", label, known_labels)
        words = [*WORD.finditer(text)]
        names = set()
        for group in classifier(text):
            covered = [word for word in words if word.start() < group["end"] and group["start"] < word.end()]
            if covered and group["entity_group"] in self._labels:
                yield Entity(covered[0].start(), covered[-1].end(), group["entity_group"])
                names |= {word[0] for word in covered if group["entity_group"] == "PER" and word[0].istitle()}
        # The model may find only one mention of a name.
        yield from (Entity(word.start(), word.end(), "PER") for word in words if word[0] in names and len(word[0]) > 1)


@cache
def _load_classifier(name: str) -> Any:
    """Presidio's wrapper of such a model skips a text on any error, which would send it unchanged."""
    try:
        with suppress_library_logging():
            model = AutoModelForTokenClassification.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            tokenizer.model_max_length = min(tokenizer.model_max_length, model.config.max_position_embeddings)
            options = {"aggregation_strategy": "simple", "stride": WINDOW_OVERLAP}
            return pipeline("token-classification", model=model, tokenizer=tokenizer, **options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the recognizer {name!r}: {get_first_line(error).rstrip('.')}. Give pseudonymize:model= a "
            "token classifier with safetensors weights, or none."
        ) from error


def _read_patterns(path: str | None) -> list[str]:
    patterns = _read_lines(path)
    for number, pattern in enumerate(patterns, 1):
        try:
            regex.compile(pattern)
        except regex.error as error:
            raise InputError(f"Pattern {number} in {path} is no regular expression: {error}. Correct it.") from error
    return patterns


def _read_lines(path: str | None) -> list[str]:
    """Return the distinct lines that are not blank, stripped."""
    if not path:
        return []
    if not Path(path).is_file() or Path(path).stat().st_size > MAX_RULE_FILE_BYTES:
        raise InputError(f"{path} is no file of at most 16 MiB. Give pseudonymize a file with one entry on each line.")
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return [*dict.fromkeys(filter(None, map(str.strip, lines)))]
