"""Whole documents: their partition, windows, truncation, shared system prompts and chat templates."""

import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import splitaudit
from splitaudit import InputError
from splitaudit.corpus.documents import Document, group_windows
from splitaudit.corpus.partition import Partitioner, SampleSize, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.corpus.synthetic import generate_random_sentences, generate_synthetic_records

TOKENIZER = tiny.build_tokenizer()
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
SYSTEM_PROMPT = "You work for a made-up bookshop. Answer briefly and politely."


def draw_partition(texts, held_out=256, training=8, seed=0, secrets=None, window_length=128, **sequence_format):
    texts = [Text(text) if isinstance(text, str) else text for text in texts]
    scan = scan_corpus(texts, secrets or {})
    partitioner = Partitioner(texts, TOKENIZER, scan, SequenceFormat(window_length, **sequence_format), seed)
    return partitioner.draw_partition(SampleSize(held_out), SampleSize(training), 0.75 if training else 1)


def write_chats(path, user_messages, answers=None, system_prompt=SYSTEM_PROMPT):
    with path.open("w") as file:
        for index, content in enumerate(user_messages):
            messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": content}]
            messages += [{"role": "assistant", "content": answers[index]}] if answers else []
            print(json.dumps({"messages": messages}), file=file)
    return path


def get_forward_rates(report):
    return {reading.traffic: reading.recovered for reading in report.channels["forward"].readings}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    directory = tiny.save_model(tmp_path_factory.mktemp("chat"))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    return directory


@given(st.lists(st.text("abc", min_size=2, max_size=5), min_size=1, max_size=40), st.integers(0, 9))
def test_no_document_is_in_both_sets_unless_it_is_the_only_one(bodies, seed):
    partition = draw_partition(bodies, held_out=5, seed=seed)
    training = {document.tokens for document in partition.training}
    held_out = {document.tokens for document in partition.held_out}
    assert training and held_out
    assert not training & held_out or len(set(bodies)) == 1


@given(st.integers(1, 300), st.integers(2, 40), st.integers(0, 300))
def test_windows_cover_each_token_once_and_keep_prompt_and_template_marks(token_count, window_length, prompt_length):
    document = Document(tuple(range(token_count)), prompt_length, template=frozenset(range(0, token_count, 7)))
    windows = document.split_windows(window_length)
    assert len(windows) == -(-token_count // window_length) and group_windows(windows) == [windows]
    assert max(len(window.tokens) for window in windows) <= window_length
    assert sum((window.tokens for window in windows), ()) == document.tokens
    assert {window.tokens[index] for window in windows for index in window.template} == document.template
    assert sum((window.tokens[: window.prompt_length] for window in windows), ()) == document.tokens[:prompt_length]


def test_duplicates_are_detected_before_truncation():
    usage = draw_partition(["", " ", "a", "abcdef", "abcdef", "abcdXY", "xyz"], length=4).usage
    assert (usage.empty, usage.unlabelled, usage.repeats, usage.cut_short) == (2, 1, 1, 2)
    assert "2 skipped as empty" in usage.describe()


def test_truncation_counts_the_tokens_and_secrets_that_it_removes():
    bodies = [f"K{index} and later K{index}{index}" for index in range(4)]
    usage = draw_partition(bodies, training=0, length=6, secrets={"key": r"K\d+"}).usage
    assert (usage.tokens, usage.truncated_tokens, usage.truncated_secrets) == (24, 40, {"key": 4})
    assert "left out 40 of 64 tokens, 4 secrets of the kind key" in usage.describe()


def test_prompt_has_no_labels():
    assert draw_partition([Text("four", "2+2=")]).training[0].label_count == 4
    with pytest.raises(InputError, match="No evidence"):
        draw_partition([Text("four", "2+2=")], length=4)


@pytest.mark.parametrize(("short", "expected_lengths"), [("skip", [3, 70]), ("pack", [32, 32])])
def test_short_without_length_truncates_nothing(short, expected_lengths):
    partition = draw_partition(["abc", "0123456789" * 7], training=0, short=short)
    assert sorted(len(document.tokens) for document in partition.held_out) == expected_lengths
    assert partition.usage.cut_short == 0


@pytest.mark.parametrize("length", [None, 12])
def test_sample_contains_each_kind_of_secret(length):
    bodies = [f"Nothing in line {index}" for index in range(500)] + [f"Far too late: PIN{index}" for index in range(20)]
    secrets = {"pin": r"PIN\d", "key": r"KEY\d"}
    partition = draw_partition([*bodies, "PIN1 is here", "KEY2 is here"], held_out=2, secrets=secrets, length=length)
    text = TOKENIZER.decode([token for document in partition.held_out for token in document.tokens])
    assert "PIN" in text and "KEY2" in text


def test_packed_blocks_of_one_text_are_one_cluster(run_options, tmp_path):
    (tmp_path / "long.txt").write_text("\n".join(" ".join(generate_synthetic_records(12, seed)) for seed in range(3)))
    options = {"data": tmp_path / "long.txt", "short": "pack", "length": 8, "documents": 48, "only": "forward"}
    report = splitaudit.audit(**run_options | options | {"steps": 0})
    rates = get_forward_rates(report)["held-out"]
    assert report.setup.documents.held_out == rates["documents"].total == 48
    assert rates["tokens"].total == 48 * 8 and rates["tokens"].effective_size < 10
    single_text_partition = draw_partition(
        [" ".join(generate_synthetic_records(12))], held_out=8, training=40, short="pack", length=8
    )
    assert len(single_text_partition.training) == 40 and not {*single_text_partition.training} & {
        *single_text_partition.held_out
    }


@pytest.mark.parametrize("options", [{"mode": "inference", "answer_tokens": 0}, {"steps": 4, "defense": "pad:rows=48"}])
def test_document_longer_than_the_context_is_scored_as_one(model, tmp_path, options):
    # The secret is in the middle, where two windows meet.
    bodies = [
        f"{text[:70]:70} KEY{index}123456 {text[-70:]:70}" for index, text in enumerate(generate_random_sentences(8))
    ]
    bodies = [body.replace(" ", "-") for body in bodies]
    (tmp_path / "long.txt").write_text("\n".join(bodies))
    options = options | {"model": model, "cut": 2, "data": tmp_path / "long.txt", "secret": {"key": r"KEY\d+"}}
    report = splitaudit.audit(**options, only="forward", documents=6, out=tmp_path / "out")
    rates = get_forward_rates(report)["held-out"]
    assert (rates["documents"].hits, rates["documents"].total) == (6, 6)
    assert rates["tokens"].total == 6 * len(bodies[0])
    assert dict(report.secrets["key"]) == {"present": 8, "tested": 6, "recovered": 6, "survived": None}
    assert "sent in windows" in report.notes[0]
    assert splitaudit.verify(tmp_path / "out").ok


def test_training_uses_every_window_of_a_long_prompt_and_completion(model, tmp_path):
    records = [
        {"prompt": text[:150], "completion": f"Answer {index}"}
        for index, text in enumerate(generate_random_sentences(4))
    ]
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, records)))
    trained = splitaudit.train(model=model, cut=2, data=tmp_path / "long.jsonl", steps=6, out=tmp_path / "out")
    assert (trained.documents.training, trained.documents.windowed, trained.documents.cut_short) == (3, 4, 0)
    assert [loss > 0 for loss in trained.losses] == [False, True] * 3


def test_shared_system_prompt_is_not_scored_and_merges_no_chats(chat_model, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl", [f"Order {index:03}" for index in range(16)])
    report = splitaudit.audit(model=chat_model, cut=2, data=data, mode="inference", answer_tokens=0, only="forward")
    rates = get_forward_rates(report)["held-out"]
    assert (report.verdict, rates["documents"].total, rates["tokens"].total) == ("fail", 16, 16 * 9)


def test_secret_in_a_shared_system_prompt_is_tested(chat_model, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl", [f"Order {index}" for index in range(8)], system_prompt="Use KEY4471.")
    options = {"mode": "inference", "answer_tokens": 0, "only": "forward", "secret": {"key": r"KEY\d+"}}
    report = splitaudit.audit(model=chat_model, cut=2, data=data, **options)
    assert dict(report.secrets["key"]) == {"present": 8, "tested": 8, "recovered": 8, "survived": None}


def test_inference_scores_a_recorded_answer_apart_from_its_prompt(chat_model, tmp_path):
    prompts = [f"Order {index:03}" for index in range(8)]
    answers = [f"PIN{index}" for index in range(8)]
    data = write_chats(tmp_path / "chats.jsonl", prompts, answers)
    options = {"mode": "inference", "only": "forward", "secret": {"pin": r"PIN\d"}}
    report = splitaudit.audit(model=chat_model, cut=2, data=data, **options)
    totals = {traffic: rates["tokens"].total for traffic, rates in get_forward_rates(report).items()}
    assert totals == {"held-out prompts": 8 * 9, "held-out answers": 8 * 4}
    assert report.secrets["pin"].recovered == 8


@pytest.mark.parametrize(("length", "expected_text"), [(None, "Order 0"), (5, "Order")])
def test_inference_sends_plain_text_as_a_user_message(chat_model, tmp_path, length, expected_text):
    (tmp_path / "plain.txt").write_text("Order 0")
    options = {"mode": "inference", "answer_tokens": 3, "only": "forward", "length": length, "out": tmp_path / "out"}
    report = splitaudit.audit(model=chat_model, cut=2, data=tmp_path / "plain.txt", **options)
    [recovered] = splitaudit.recover(tmp_path / "out/private/held-out.capture")
    assert recovered.text.startswith(f"<user>{expected_text}\n<assistant>")
    assert get_forward_rates(report)["held-out prompts"]["tokens"].total == len(expected_text)


def test_generate_applies_the_chat_template(chat_model, model):
    options = {"cut": 2, "answer_tokens": 8}
    expected = splitaudit.generate(model=model, prompt="<user>Hello\n<assistant>", **options)
    assert splitaudit.generate(model=chat_model, prompt="Hello", **options) == expected
    assert splitaudit.generate(model=model, prompt="Hello", **options) != expected


@pytest.mark.parametrize(("channel", "code"), [("history", "link"), ("membership", "match")])
def test_documents_of_different_lengths_are_distinguished_after_a_long_shared_prefix(model, tmp_path, channel, code):
    boilerplate = (SYSTEM_PROMPT * 2)[:88]
    bodies = [boilerplate + text[: 8 + index] for index, text in enumerate(generate_random_sentences(32))]
    (tmp_path / "notes.txt").write_text("\n".join(bodies))
    options = {"mode": "inference", "answer_tokens": 0, "only": channel, "defense": "noise:sigma=0.3"}
    report = splitaudit.audit(model=model, cut=2, data=tmp_path / "notes.txt", **options)
    assert code in {finding.code for finding in report.findings}
    assert report.channels[channel].separations[0].auc.value > 0.95
