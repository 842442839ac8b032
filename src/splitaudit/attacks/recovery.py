"""Recovering text from a capture's view, without its ground truth: load the attacker, run it and write the result."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.attacks.base import Guess, Knowledge, find_attack, run_attack
from splitaudit.attacks.model_free.structural import drop_zero_gradient_decoys
from splitaudit.capture.view import View
from splitaudit.common.errors import InputError
from splitaudit.common.files import write_file
from splitaudit.common.progress import track_progress
from splitaudit.common.wire import CHANNEL_MESSAGES, Cut
from splitaudit.config.options import RecoverOptions
from splitaudit.defenses.base import Defense
from splitaudit.defenses.spec import is_installed
from splitaudit.models.devices import choose_device, choose_search_dtype
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.parts import find_blocks, measure_hidden_width
from splitaudit.models.tokenizer_loading import load_tokenizer

# Exceeds the JSON line of the longest sequence that a capture can hold.
_MAX_LINE_BYTES = 2**27


class Recovered(BaseModel):
    """One reconstructed sequence, with a confidence from 0 to 1 for each token."""

    token_ids: list[int] = Field(repr=False)
    text: str
    confidence: list[float] = Field(repr=False)

    @classmethod
    def from_guess(cls, guess: Guess, tokenizer: Tokenizer) -> "Recovered":
        guess = guess.sort_rows()
        token_ids = guess.tokens.tolist()
        return cls(
            token_ids=token_ids,
            text=tokenizer.decode(token_ids, clean_up_tokenization_spaces=False),
            confidence=[round(value, 4) for value in guess.confidence.tolist()],
        )


def load_attacker(
    model: str, tokenizer: Tokenizer, cut: str, device: str, defenses: Sequence[str | Defense] = ()
) -> Knowledge:
    """Load the attacker's copy of a model. The weights after the cut are loaded on first use.

    Args:
        model: A model name or directory.
        cut: The server's blocks, as in `--cut`.
        device: As in `--device`.
        defenses: The defenses that the attacker assumes.

    Raises:
        InputError: The model cannot be loaded, or `cut` or `device` is invalid.
    """
    torch_device = choose_device(device)
    parsed_cut = Cut.parse(cut)
    weights = LazyModel.load(model, torch_device, choose_search_dtype(torch_device), parsed_cut)
    server_block_range = parsed_cut.get_block_range(len(find_blocks(weights.partial_model)))
    return Knowledge(weights, tokenizer, server_block_range, defenses)


def check_view_matches_model(view: View, knowledge: Knowledge) -> None:
    """Raise `InputError` unless the widths and positions in `view` are possible for the attacker's model."""
    hidden_size = measure_hidden_width(knowledge.weights.partial_model)
    model_name = knowledge.weights.partial_model.name_or_path
    for message, width in view.widths.items():
        if width != hidden_size:
            raise InputError(
                f"{message} in {view.path} has width {width}, and the hidden states of {model_name} have "
                f"{hidden_size}. Name the model that produced the traffic."
            )
    if view.positions > knowledge.position_limit:
        raise InputError(
            f"{view.path} reaches position {view.positions}, and {model_name} takes {knowledge.position_limit}. "
            "Name the model that produced the traffic, or record its position_ids."
        )


def recover(options: RecoverOptions) -> list[Recovered]:
    """Run one attack on one channel of a capture, and write the result to `options.out` if that is set.

    Returns:
        One reconstruction for each sequence, in capture order.

    Raises:
        InputError: The capture has no model, cut or message for the channel, or does not match the model; or
            `options.out` exists and is not an earlier output.
    """
    assert options.capture
    attack = find_attack(options.attack)
    view = View(options.capture)
    manifest = view.manifest
    model = options.attacker_model or manifest.model
    if not model or not manifest.cut:
        remedy = "Give --attacker-model." if manifest.cut else "Record again, and give both to splitaudit.record."
        raise InputError(f"Recovery needs a model and a cut, and {view.path} does not name both. {remedy}")
    usable_messages = [message for message in CHANNEL_MESSAGES[options.channel] if message != "response"]
    if not any(view.rows[message] for message in usable_messages):
        raise InputError(f"{view.path} holds none of {', '.join(usable_messages)}. Record one.")
    tokenizer = load_tokenizer(*filter(None, (manifest.model, options.attacker_model)))
    if options.out:
        _check_replaceable(options.out, tokenizer)
        options.out.parent.mkdir(parents=True, exist_ok=True)
    defenses = [spec for spec in manifest.defenses if is_installed(spec)]
    knowledge = load_attacker(model, tokenizer, manifest.cut, options.device, defenses)
    check_view_matches_model(view, knowledge)
    guesses = run_attack(attack, map(drop_zero_gradient_decoys, view), options.channel, knowledge)
    recovered = [Recovered.from_guess(guess, tokenizer) for guess in track_progress(guesses, "Recovering", len(view))]
    if options.out:
        # The file may have been created while the attack ran.
        _check_replaceable(options.out, tokenizer)
        write_recovered(options.out.resolve(), recovered)
    return recovered


def _check_replaceable(path: Path, tokenizer: Tokenizer) -> None:
    """Raise `InputError` unless `path` is absent, empty, or an unedited output of `recover` with this tokenizer."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is a directory or a device. Give --out a file name such as recovered.jsonl.")
    with path.open("rb") as file:
        lines = iter(partial(file.readline, _MAX_LINE_BYTES), b"")
        if not all(_is_recovered_line(line, tokenizer) for line in lines):
            raise InputError(
                f"{path} already exists, and is not an unedited output of `recover` for this model. "
                "Choose another --out, or delete the file first."
            )


def _is_recovered_line(line: bytes, tokenizer: Tokenizer) -> bool:
    try:
        recovered = Recovered.model_validate_json(line)
    except ValidationError:
        return False
    return (
        line == f"{recovered.model_dump_json()}\n".encode()
        and all(0 <= token_id < 2**32 for token_id in recovered.token_ids)
        and recovered.text == tokenizer.decode(recovered.token_ids, clean_up_tokenization_spaces=False)
    )


def write_recovered(path: Path, recovered: Iterable[Recovered]) -> None:
    """Write one JSON line for each sequence."""
    write_file(path, "".join(sequence.model_dump_json() + "\n" for sequence in recovered))
