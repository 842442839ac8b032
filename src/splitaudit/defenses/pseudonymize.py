import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

from faker import Faker
from pydantic.dataclasses import dataclass

from splitaudit.common.extras import require_extra
from splitaudit.defenses.base import DefenseContext, DefenseProperties

if TYPE_CHECKING:
    from splitaudit.defenses.entity_detection import Entity, EntityDetector

# After this many collisions the values of a kind count as used up, and a pseudonym joins several.
ATTEMPTS_PER_LENGTH = 8
# A kind that is not listed gets random letters and digits in the original's shape.
_GENERATORS: dict[str, Callable[[Faker], str]] = {
    "FIRST_NAME": lambda faker: faker.first_name(),
    "LAST_NAME": lambda faker: faker.last_name(),
    "LOC": lambda faker: faker.city(),
    "ORG": lambda faker: f"{faker.last_name()} {faker.company_suffix()}",
    "EMAIL_ADDRESS": lambda faker: faker.safe_email(),
    "CREDIT_CARD": lambda faker: faker.credit_card_number("visa16"),
    "IBAN_CODE": lambda faker: faker.iban(),
    "IP_ADDRESS": lambda faker: faker.ipv4_private(),
    "WORD": lambda faker: faker.last_name(),
}


@dataclass
class Pseudonymize:
    """Replace names, places, organizations, emails, long numbers and keys by made-up ones, and restore the answer.

    `patterns` and `words` are files of further regular expressions and phrases, one on each line. `labels` are those
    of `model` that are replaced. The same value always gets the same pseudonym in a run.
    """

    model: str = "dslim/bert-base-NER"
    labels: str = "PER+LOC+ORG"
    patterns: str | None = None
    words: str | None = None

    properties = DefenseProperties(acts_on="text")

    def __post_init__(self) -> None:
        self._pseudonyms: dict[str, str] = {}
        self._originals: dict[str, str] = {}

    def apply(self, text: str, context: DefenseContext) -> str:
        parts, position = [], 0
        for start, end, kind in _merge_overlaps(self._detector.iter_entities(text)):
            words = text[start:end].split() if kind == "PER" else [text[start:end]]
            # Each word of a name has a pseudonym, so that a first name alone stays consistent with the full name.
            kinds = ["FIRST_NAME", *["LAST_NAME"] * (len(words) - 1)] if kind == "PER" else [kind]
            pseudonyms = [self._get_pseudonym(*pair, text, context) for pair in zip(words, kinds, strict=True)]
            parts += [text[position:start], " ".join(pseudonyms)]
            position = end
        return "".join([*parts, text[position:]])

    def iter_replaced_spans(self, text: str) -> Iterator[tuple[int, int]]:
        return ((entity.start, entity.end) for entity in self._detector.iter_entities(text))

    def undo(self, answer: str) -> str:
        candidates = sorted((pseudonym for pseudonym in self._originals if pseudonym in answer), key=len, reverse=True)
        # A pseudonym is not restored inside a longer word or number.
        boundary = "(?!(?<=[A-Za-z])[A-Za-z]|(?<=[0-9])[0-9])"
        pattern = f"{boundary}(?:{'|'.join(map(re.escape, candidates))}){boundary}"
        return re.sub(pattern, lambda match: self._originals[match[0]], answer) if candidates else answer

    @cached_property
    def _detector(self) -> "EntityDetector":
        """It is built on first use, as an attacker's copy of this defense needs neither the extra nor the files."""
        require_extra("pseudonymize", "The defense pseudonymize")
        from splitaudit.defenses.entity_detection import EntityDetector

        model_name = None if self.model.lower() == "none" else self.model
        return EntityDetector(model_name, self.labels.split("+"), self.patterns, self.words)

    @cached_property
    def _faker(self) -> Faker:
        return Faker("en_US")

    def _get_pseudonym(self, value: str, kind: str, text: str, context: DefenseContext) -> str:
        """It derives from the run's key, so a resumed run sends the same one, and the server cannot compute it."""
        if value not in self._pseudonyms:
            self._faker.seed_instance(context.secret.derive_for_run(f"pseudonym {value}").uniform(4).numpy().tobytes())
            shape = re.sub(r"[^\W\d_]", "?", re.sub(r"\d", "#", value)) if re.search(r"[^\W_]", value) else "????"
            generate = _GENERATORS.get(kind, lambda faker: faker.bothify(shape))
            for attempt in count(ATTEMPTS_PER_LENGTH):
                pseudonym = "-".join(generate(self._faker) for _ in range(attempt // ATTEMPTS_PER_LENGTH))
                is_used = pseudonym in self._originals or pseudonym in self._pseudonyms or pseudonym in text
                if not is_used and not (len(value) > 2 and value in pseudonym):
                    break
            self._pseudonyms[value] = pseudonym
            self._originals[pseudonym] = value
        return self._pseudonyms[value]


def _merge_overlaps(entities: Iterable["Entity"]) -> list["Entity"]:
    """Return the union of overlapping entities, in order, each with the kind of its first and longest member."""
    merged: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: (entity.start, -entity.end)):
        if merged and entity.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, entity.end))
        else:
            merged.append(entity)
    return merged


DEFENSE = Pseudonymize
