"""The `response` channel on chats that end with a recorded answer."""

import json

import pytest
import tiny

import splitaudit
from splitaudit.channels import evaluation
from splitaudit.corpus.synthetic import generate_random_sentences

CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


@pytest.fixture
def chat_options(tmp_path):
    """An inference audit of `response` on 16 of 48 chats, each with one PIN in its prompt."""
    # A random model with tied embeddings would generate one token throughout.
    model = tiny.save_model(tmp_path / "model", "llama")
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(model)
    chats = (
        [{"role": "user", "content": f"PIN{index:02} {text[:12]}"}, {"role": "assistant", "content": text[-12:]}]
        for index, text in enumerate(generate_random_sentences(48))
    )
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return {"model": model, "cut": "1:3", "data": data, "documents": 16, "mode": "inference", "only": "response"}


def test_generated_answers_are_recovered_and_their_prompts_count_secrets_once(chat_options, tmp_path):
    report = splitaudit.audit(**chat_options, answer_tokens=6, secret={"pin": r"PIN\d\d"}, out=tmp_path / "run")
    readings = [reading for reading in report.channels["response"].readings if reading.attack == "standard"]
    rates = {reading.traffic: reading.recovered["tokens"].rate for reading in readings}
    assert rates["generated answers"] > 0.95
    assert rates["held-out answers"] < 0.1
    assert report.verdict == "fail"
    assert "(generated answers traffic)" in report.summary
    assert (report.secrets["pin"].present, report.secrets["pin"].tested) == (48, 16)
    assert splitaudit.verify(tmp_path / "run").ok


@pytest.mark.parametrize("options", [{"answer_tokens": 0}, {"mode": "training", "steps": 0}])
def test_audit_that_generates_nothing_spends_no_error_rate_on_generated_answers(chat_options, options, monkeypatch):
    def list_gates():
        return [reading.gates for reading in splitaudit.audit(**chat_options | options).channels["response"].readings]

    def build_table_without_evaluator(*args, **kwargs):
        table = build_table(*args, **kwargs)
        return table | {"response": [item for item in table["response"] if item.name != "generated-answers"]}

    gates = list_gates()
    build_table = evaluation.build_evaluator_table
    monkeypatch.setattr(evaluation, "build_evaluator_table", build_table_without_evaluator)
    assert gates == list_gates() != []
