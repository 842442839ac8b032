"""The attack interface: its inputs and output, and how an attack is loaded and applied to a view."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.capture.view import SequenceTensors
from splitaudit.common.errors import InputError
from splitaudit.common.wire import CHANNEL_MESSAGES, Channel, Message
from splitaudit.config.registry import construct_plugin, get_spec_name, load_plugin
from splitaudit.defenses.base import Defense
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.loading import get_position_limit
from splitaudit.models.parts import ClientModel

# Enough rows to estimate the victim's weight drift, and few enough that a capture of any size can be streamed.
CHUNK_ROWS = 8192

# Consecutive packed documents that attend to each other. An attack receives them as one sequence.
_ContextGroup = list[SequenceTensors]


@dataclass
class Knowledge:
    """Everything that the attacker has besides the view.

    Attributes:
        weights: The attacker's copy of the model.
        server_block_range: The indices of the server's blocks.
        defenses: The description of the defenses, without their seeds or keys.
        public_text: `[sequence_count, length]` auxiliary token ids. If None, attacks sample them from the model.
        defense_state: The trained parameters of `defenses`, from `DefensePipeline.state_dict`. If it is empty, the
            attacker has only their recipe.
        cache: Values that attacks derive from the other fields and reuse between calls.
    """

    weights: LazyModel
    tokenizer: Tokenizer
    server_block_range: range
    defenses: Sequence[str | Defense] = ()
    public_text: Tensor | None = None
    cache: dict[str, Any] = field(default_factory=dict)
    defense_state: dict[str, Tensor] = field(default_factory=dict)

    def with_defenses(self, defenses: list[str | Defense]) -> "Knowledge":
        """Return the same attacker assuming `defenses`. Each assumption has a separate cache."""
        if list(self.defenses) == defenses:
            return self
        if (key := f"assuming {defenses}") not in self.cache:
            self.cache[key] = self.derive_attacker(defenses)
        return self.cache[key]

    def derive_attacker(self, defenses: Sequence[str | Defense], state: dict[str, Tensor] | None = None) -> "Knowledge":
        """Like `with_defenses`, but the result is not kept. Both share the attacker that assumes no defense."""
        cache = {f"assuming {[]}": self.with_defenses([])} if defenses else {}
        return replace(self, defenses=defenses, cache=cache, defense_state=state or {})

    def build_pipeline(self) -> DefensePipeline:
        """Return the attacker's own copy of the defenses, ready to run on public text."""
        pipeline = DefensePipeline(self.defenses)
        pipeline.setup(self.weights.partial_model, lambda: self.tokenizer)
        pipeline.load_state_dict(self.defense_state)
        return pipeline

    @property
    def model(self) -> PreTrainedModel:
        """The full model. This loads the weights after the cut, which `scorer` and `embeddings` do not need."""
        return self.weights.load_full_model()

    @property
    def embeddings(self) -> Tensor:
        """`[vocabulary_size, embedding_width]`: the input embeddings."""
        return self.weights.partial_model.get_input_embeddings().weight

    @property
    def device(self) -> torch.device:
        return self.embeddings.device

    @property
    def position_limit(self) -> int:
        return get_position_limit(self.weights.partial_model)

    @cached_property
    def scorer(self) -> CandidateForward:
        """Computes the activations at the cut for candidate tokens."""
        return CandidateForward(self.weights.partial_model, self.server_block_range.start)

    @cached_property
    def full_model(self) -> ClientModel:
        """The model as a client that runs every block."""
        return ClientModel(self.model, range(0))

    @cached_property
    def token_case_classes(self) -> Tensor:
        """`[vocabulary_size]` classes from 0 to 3: 2 for a leading space, plus 1 for an initial capital."""
        vocabulary_size = self.scorer.vocabulary_size
        token_count = min(len(self.tokenizer), vocabulary_size)
        # Decode each token after a prefix, because some tokenizers strip the space from the first token.
        prefix_id = self.tokenizer("a", add_special_tokens=False).input_ids[-1]
        token_pairs = [[prefix_id, token_id] for token_id in range(token_count)]
        texts = [text[1:] for text in self.tokenizer.backend_tokenizer.decode_batch(token_pairs)]
        classes = [2 * text[:1].isspace() + text.strip()[:1].isupper() for text in texts]
        return torch.tensor(classes + [0] * (vocabulary_size - token_count), device=self.device)


@dataclass(frozen=True)
class Traffic:
    """The observed tensors of several sequences.

    Attributes:
        layout: The sequence and position of each row.
        messages: `[row_count, width]` for each message, with the sequences concatenated.
    """

    layout: RaggedLayout
    messages: dict[Message, Tensor]

    @classmethod
    def from_sequences(cls, sequences: Sequence[SequenceTensors], device: torch.device) -> "Traffic":
        """Concatenate `sequences`, which must all have the same messages, on `device`."""
        lengths = torch.tensor([len(sequence) for sequence in sequences], device=device)
        combined = _concatenate_sequences(sequences)
        messages = {name: rows.to(device) for name, rows in combined.messages.items()}
        return cls(RaggedLayout(lengths, combined.positions.to(device)), messages)


@dataclass(frozen=True)
class Guess:
    """An attack's reconstruction.

    Attributes:
        tokens: `[row_count]`, the predicted token id of each row.
        confidence: `[row_count]`, the attack's estimate of the probability that each token is correct.
        order: `[row_count]`, the row index for each text position. None if the rows were not shuffled.
        converged: False if the search stopped while its result was still changing.
        invariant: On a wire that a secret key hides, what the attack matched in place of the rows, in plain words.
    """

    tokens: Tensor
    confidence: Tensor
    order: Tensor | None = None
    converged: bool = True
    invariant: str | None = None

    def split_sequences(self, layout: RaggedLayout) -> list["Guess"]:
        """Return one guess for each sequence of `layout`, on the CPU, with `order` relative to that sequence."""
        lengths = layout.lengths.tolist()
        token_ids = self.tokens.cpu().split(lengths)
        confidences = self.confidence.float().cpu().split(lengths)
        orders: Sequence[Tensor | None] = [None] * len(lengths)
        if self.order is not None:
            orders = layout.index_in_sequence[self.order].cpu().split(lengths)
        return [
            replace(self, tokens=tokens, confidence=confidence, order=order)
            for tokens, confidence, order in zip(token_ids, confidences, orders, strict=True)
        ]

    def sort_rows(self) -> "Guess":
        """Return the guess in text order."""
        return self if self.order is None else Guess(self.tokens[self.order], self.confidence[self.order])


class Attack(Protocol):
    def __call__(self, traffic: Traffic, knowledge: Knowledge) -> Guess:
        """Reconstruct one token for each row, from whichever messages `traffic` has."""


def create_attacker_generator() -> SecureGenerator:
    """Return the randomness of the attacker's own copy of the defenses. It is unrelated to the client's."""
    return SecureGenerator(b"the attacker's own")


def find_attack(spec: str) -> Attack:
    """Load the attack that `spec` names: `name` or `FILE.py:Class`, with any `:key=value,...` after it.

    Raises:
        InputError: The name is unknown, or a setting is unknown or invalid.
    """
    attack, settings = load_plugin("attack", spec)
    if isinstance(attack, type):
        attack = construct_plugin(spec, attack, settings)
    elif settings:
        if not is_dataclass(attack):
            raise InputError(f"The attack {get_spec_name(spec)} has no settings. Give its name alone.")
        attack = construct_plugin(spec, type(attack), settings)
    if not callable(attack):
        raise InputError(f"The attack {spec} must have a method __call__(traffic, knowledge) that returns a Guess.")
    return attack


def run_attack(
    attack: Attack, sequences: Iterable[SequenceTensors], channel: Channel, knowledge: Knowledge
) -> Iterator[Guess]:
    """Stream `sequences` through `attack` in chunks, passing only the messages of `channel`.

    Yields:
        One guess for each sequence, in order. It has no rows if the sequence has no traffic on `channel`.
    """
    selected = (sequence.select_messages(CHANNEL_MESSAGES[channel]) for sequence in sequences)
    for groups in _iter_chunks(_group_by_context(selected)):
        chunk = [group[0] if len(group) == 1 else _concatenate_sequences(group) for group in groups]
        guesses = _attack_chunk(attack, chunk, channel, knowledge)
        for index, group in enumerate(groups):
            yield from _split_group_guess(guesses.get(index), group)


def _attack_chunk(
    attack: Attack, sequences: list[SequenceTensors], channel: Channel, knowledge: Knowledge
) -> dict[int, Guess]:
    """Call `attack` once for each set of messages. Returns guesses by index, for the sequences that have traffic."""
    insufficient_messages = {"response"} if channel == "joint" else set()
    indices_by_messages: dict[tuple[Message, ...], list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if len(sequence) and sequence.messages.keys() - insufficient_messages:
            indices_by_messages[tuple(sequence.messages)].append(index)
    guesses: dict[int, Guess] = {}
    for indices in indices_by_messages.values():
        traffic = Traffic.from_sequences([sequences[index] for index in indices], knowledge.device)
        with torch.no_grad():
            guess = attack(traffic, knowledge)
        guesses.update(zip(indices, guess.split_sequences(traffic.layout), strict=True))
    return guesses


def _split_group_guess(guess: Guess | None, group: _ContextGroup) -> list[Guess]:
    """Return one guess for each document of `group`. They are empty if `guess` is None."""
    if guess is None:
        return [Guess(torch.empty(0, dtype=torch.long), torch.empty(0))] * len(group)
    if len(group) == 1:
        return [guess]
    lengths = [len(sequence) for sequence in group]
    return [
        replace(guess, tokens=tokens, confidence=confidence, order=None)
        for tokens, confidence in zip(guess.tokens.split(lengths), guess.confidence.split(lengths), strict=True)
    ]


def _group_by_context(sequences: Iterable[SequenceTensors]) -> Iterator[_ContextGroup]:
    group: _ContextGroup = []
    for sequence in sequences:
        if group and not (sequence.attends_to_previous and sequence.messages.keys() == group[0].messages.keys()):
            yield group
            group = []
        group.append(sequence)
    if group:
        yield group


def _concatenate_sequences(sequences: Sequence[SequenceTensors]) -> SequenceTensors:
    messages = {name: torch.cat([sequence.messages[name] for sequence in sequences]) for name in sequences[0].messages}
    return SequenceTensors(messages, torch.cat([sequence.positions for sequence in sequences]))


def _iter_chunks(groups: Iterable[_ContextGroup]) -> Iterator[list[_ContextGroup]]:
    """Yield chunks of at least CHUNK_ROWS rows. A shorter remainder is appended to the last chunk."""
    previous_chunk: list[_ContextGroup] = []
    current_chunk: list[_ContextGroup] = []
    row_count = 0
    for group in groups:
        current_chunk.append(group)
        row_count += sum(map(len, group))
        if row_count >= CHUNK_ROWS:
            if previous_chunk:
                yield previous_chunk
            previous_chunk = current_chunk
            current_chunk = []
            row_count = 0
    yield previous_chunk + current_chunk
