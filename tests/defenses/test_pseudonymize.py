"""The defense `pseudonymize`, with the pretrained recognizer."""

import re
import socket

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit import InputError
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pseudonymize import Pseudonymize
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime.client import Client
from splitaudit.runtime.defended_batch import DefendedBatch


def apply_defense(defense, text, key=b"test"):
    return defense.apply(text, DefenseContext.from_mask(torch.ones(1, 0), SecureGenerator(key)))


def test_entities_get_consistent_distinct_values_of_their_kind_and_are_restored():
    defense = Pseudonymize()
    text = "I am Maria Keller from Lisbon. Maria's email is mk@corp.internal, and her card is 4111-1111-1111-1112."
    sent = apply_defense(defense, text)
    pattern = r"I am (\w+) (\w+) from ([\w ]+)\. (\w+)'s email is \S+@example\.\w+, and her card is \d{16}\."
    first_name, last_name, _, repeated_name = re.fullmatch(pattern, sent).groups()
    assert first_name == repeated_name != last_name
    assert not re.search("Maria|Keller|Lisbon|mk@|1111-", sent)
    assert apply_defense(defense, "Thank you, Maria Keller.") == f"Thank you, {first_name} {last_name}."
    assert defense.undo(sent) == text
    assert apply_defense(Pseudonymize(), text) == sent != apply_defense(Pseudonymize(), text, b"another run")


def test_name_after_the_recognizers_context_is_replaced():
    assert "Keller" not in apply_defense(Pseudonymize(), "it is late. " * 150 + "My name is Maria Keller.")


@pytest.mark.parametrize(
    "value",
    [
        *("a.b+c@mail.example.co.uk", "2223 0031 2200 3222", "4111.1111.1111.1111", "630400000000", "078-05-1120"),
        *(
            "+44 20 7946 0958",
            "(212) 555-0134",
            "GB82 WEST 1234 5698 7654 32",
            "192.168.4.17",
            "sk-test_4eC39HqLyjWDarjtT1",
        ),
    ],
)
def test_patterns_cover_the_whole_value_without_the_network(value, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("A host was looked up."))
    text = f"it is {value}, thanks"
    covered = {index for span in Pseudonymize(model="none").iter_replaced_spans(text) for index in range(*span)}
    assert "".join(character for index, character in enumerate(text) if index not in covered) == "it is , thanks"


@given(st.lists(st.emails() | st.from_regex(r"[0-9]{9,19}", fullmatch=True), max_size=6))
def test_undo_inverts_apply(values):
    defense, text = Pseudonymize(model="none"), " and ".join(values)
    sent = apply_defense(defense, text)
    assert defense.undo(sent) == text
    assert not {*values} & {*sent.split()}


def test_pseudonyms_stay_distinct_when_a_shape_is_used_up(tmp_path):
    (tmp_path / "patterns.txt").write_text("\ufeff\\b\\d\\b\r\n\r\n", encoding="utf-8")
    (tmp_path / "words.txt").write_text("Project Falcon\n")
    defense = Pseudonymize(model="none", patterns=str(tmp_path / "patterns.txt"), words=str(tmp_path / "words.txt"))
    assert len({apply_defense(defense, str(digit)) for digit in range(10)}) == 10
    assert "alcon" not in apply_defense(defense, "about project falcon")


@pytest.mark.parametrize(
    ("settings", "message"), [("patterns=absent.txt", "absent.txt is no file"), ("labels=PERSON", "Choose from: LOC")]
)
def test_invalid_setting_names_the_cause(model, settings, message):
    with pytest.raises(InputError, match=message):
        splitaudit.generate(model=model, cut=2, prompt="Dear Ada", defense=f"pseudonymize:{settings}")


def test_generate_sends_the_pseudonym_and_restores_the_answer(model, monkeypatch):
    sent_texts = []

    def echo_prompt(client, prompts, token_count):
        sent_ids = DefendedBatch.from_batch(prompts, client.defenses, client.secret, "left").sent.input_ids
        sent_texts.append(client.defenses.tokenizer.decode(sent_ids[0]))
        return sent_ids.tolist()

    monkeypatch.setattr(Client, "generate", echo_prompt)
    answers = splitaudit.generate(model=model, cut=2, prompt="to ada@x.org now", defense="pseudonymize:model=none")
    assert re.fullmatch(r"to \w+@example\.\w+ now", sent_texts[0])
    assert answers == ["to ada@x.org now"]
