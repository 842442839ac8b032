"""Defenses of text, tokens and embeddings. The truth and the price are those of the user's original text."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from loopback import start_server

import splitaudit
from splitaudit import InputError
from splitaudit.corpus.documents import Document
from splitaudit.defenses.base import DefenseProperties
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.defended_batch import DefendedBatch, align_tokens

TOKENIZER = tiny.build_tokenizer()


class Replace:
    properties = DefenseProperties(acts_on="text")

    def __init__(self, old, new):
        self.old, self.new = old, new

    def apply(self, text, context):
        return text.replace(self.old, self.new)


class Bracket(Replace):
    def undo(self, answer):
        return f"[{answer}]"


class ShiftTokens:
    properties = DefenseProperties(acts_on="tokens")

    def __init__(self, offset=1):
        self.offset = offset

    def apply(self, token_ids, context):
        return (token_ids + self.offset) % 256


def defend_documents(documents, defenses, side="right"):
    pipeline = DefensePipeline(defenses)
    pipeline.setup(tiny.build_model(), tiny.build_tokenizer)
    return DefendedBatch.from_batch(Batch.from_documents(documents, "cpu", side), pipeline, SecureGenerator(b""), side)


def create_document(text, **fields):
    return Document(tuple(TOKENIZER(text).input_ids), **fields)


def get_forward_reading(report):
    return report.channels["forward"].readings[0]


@given(st.lists(st.integers(0, 5), max_size=30), st.lists(st.integers(0, 5), max_size=30))
def test_alignment_is_strictly_increasing_and_within_the_sent_tokens(original_ids, sent_ids):
    indices = [index for index in align_tokens(original_ids, sent_ids) if index >= 0]
    assert indices == sorted(set(indices)) and all(index < len(sent_ids) for index in indices)
    assert align_tokens(original_ids, original_ids) == [*range(len(original_ids))]


@pytest.mark.parametrize("side", ["left", "right"])
def test_text_defense_leaves_the_template_and_aligns_each_original_token(side):
    documents = [create_document("ab:xaby", template=frozenset(range(3))), create_document("abab!")]
    defended = defend_documents(documents, [Replace("ab", "Z"), Replace("y", "yyyy")], side)
    sent, positions = defended.sent, defended.positions
    assert [TOKENIZER.decode(ids[mask]) for ids, mask in zip(sent.input_ids, sent.mask, strict=True)] == [
        "ab:xZyyyy",
        "ZZ!",
    ]
    aligned = [
        "".join(TOKENIZER.decode(ids[index]) if index >= 0 else "-" for index in indices[mask])
        for ids, indices, mask in zip(sent.input_ids, positions, defended.original.mask, strict=True)
    ]
    assert aligned == ["ab:xZ-y", "ZZ--!"] or aligned == ["ab:xZyy", "ZZ--!"]


def test_each_original_label_is_predicted_from_the_last_row_before_it():
    defended = defend_documents([create_document("a--bc")], [Replace("-", ""), Replace("b", "b++")])
    rows, _ = defended.get_scored_rows()
    assert rows.flatten().tolist()[:4] == [0, 0, 0, 3]


def test_token_defense_trains_on_the_sent_labels_and_keeps_public_tokens():
    document = Document((256, 5, 6, 7), prompt_length=3, template=frozenset([1]))
    defended = defend_documents([document], [ShiftTokens()])
    assert defended.sent.input_ids.tolist() == [[256, 5, 7, 8]]
    assert defended.sent.labels.tolist() == [[-100, -100, -100, 8]]
    assert defended.build_truth(torch.arange(4)[None])["input_ids"].tolist() == [[256, 5, 6, 7]]


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_audit_scores_the_original_text_when_the_token_count_changes(model, tmp_path, mode):
    texts = [
        f"{index}x{TOKENIZER.decode(ids % 20 + 64)} KEY{index:03}"
        for index, ids in enumerate(tiny.draw_token_ids(16, 12))
    ]
    (tmp_path / "data.txt").write_text("\n".join(texts))
    options = {"model": model, "cut": 2, "data": tmp_path / "data.txt", "steps": 0, "documents": 16, "only": "forward"}
    options |= {"mode": mode, "answer_tokens": 3, "secret": {"key": "KEY", "digits": r"\d{3}"}, "out": tmp_path / "run"}
    report = splitaudit.audit(**options, defense=[Replace("KEY", ""), Replace("x", "x#####")])
    tokens = get_forward_reading(report).recovered["tokens"]
    assert tokens.total == sum(map(len, texts)) and tokens.hits == tokens.total - 3 * 16
    assert (report.secrets["key"].tested, report.secrets["key"].recovered) == (16, 0)
    assert report.secrets["digits"].recovered == 16
    assert splitaudit.verify(tmp_path / "run").ok


def test_encoded_text_is_never_a_pass(run_options):
    class Reverse(Replace):
        def apply(self, text, context):
            return "".join(chr(0x4E00 + ord(character)) for character in text)

    report = splitaudit.audit(**run_options | {"steps": 0}, only="forward", defense=Reverse("", ""), utility_limit=99)
    assert get_forward_reading(report).recovered["tokens"].rate < 0.05
    assert "attack-not-adapted" in [finding.code for finding in report.findings]


def test_history_and_metadata_follow_the_original_text_under_a_random_defense(run_options):
    class AppendRandomLength(Replace):
        def apply(self, text, context):
            return text.ljust(50 + int(30 * context.secret.uniform(1)), "#")

    options = run_options | {"steps": 0, "documents": 48, "only": ["history", "metadata"]}
    channels = splitaudit.audit(**options, defense=AppendRandomLength("", "")).channels
    assert channels["history"].separations[0].gate.leaks and channels["history"].readings[0].leaks
    assert not channels["metadata"].leaks


def test_text_defense_that_changes_nothing_has_no_cost(run_options):
    report = splitaudit.audit(**run_options, only="forward", defense=Replace("", ""))
    assert report.price.added_loss == pytest.approx(0, abs=1e-6)


def test_standard_inverts_a_users_substitution_from_samples_of_it(run_options):
    options = run_options | {"steps": 0, "only": ["forward", "gradient"], "attack": ["standard", "ridge-beam"]}
    report = splitaudit.audit(**options, defense=[ShiftTokens(), ShiftTokens(5)])
    standard, blind = (reading.recovered["tokens"].rate for reading in report.channels["forward"].readings[:2])
    assert standard > 0.99 and blind < 0.05
    assert report.channels["gradient"].readings[0].recovered["tokens"].rate > 0.5


def test_generate_defends_the_prompt_and_restores_the_answer(model):
    options = {"model": model, "cut": "1:3", "answer_tokens": 6}
    expected = splitaudit.generate(**options, prompt=["Dear Zed", "Hi"])
    answers = splitaudit.generate(**options, prompt=["Dear Alexandra", "Hi"], defense=Bracket("Alexandra", "Zed"))
    assert answers == [f"[{answer}]" for answer in expected]


def test_generated_tokens_pass_through_a_token_defense_too(model, keys, tmp_path):
    with start_server(model, keys, record=tmp_path / "view") as remote:
        options = {"model": model, "cut": "1:3", "answer_tokens": 5, "out": tmp_path / "run"}
        (answer,) = splitaudit.generate(**options | remote, prompt="abc", defense=ShiftTokens())
    (recovered,) = splitaudit.recover(next((tmp_path / "view").glob("*.capture")))
    original_ids = [(token_id - 1) % 256 for token_id in recovered.token_ids]
    assert len(original_ids) == 7 and ("abc" + answer).startswith(TOKENIZER.decode(original_ids).rstrip("\ufffd"))


class ReturnNothing(Replace):
    def apply(self, text, context):
        return None


class DropToken(ShiftTokens):
    def apply(self, token_ids, context):
        return token_ids[:, 1:]


@pytest.mark.parametrize(
    ("defenses", "message"),
    [
        (["santext:on=activation"], "acts on tokens.*Leave out on="),
        (["noise:on=tokens"], "message 'tokens'"),
        (["mid:on=response_grad"], "no loss depends on a gradient"),
        (["flip-signs", "santext"], "santext must really run. Give it before flip-signs"),
        (["latent", "mid"], "Leave out mid"),
        ([ReturnNothing("", "")], "returned NoneType. Return a string"),
        ([DropToken()], "write a defense of text"),
        ([Replace("e", "e" * 200)], "lengthens a sequence"),
    ],
)
def test_invalid_input_defense_is_rejected_with_a_remedy(run_options, defenses, message):
    with pytest.raises(InputError, match=message):
        splitaudit.audit(**run_options, only="forward", defense=defenses)
