"""`--policy secrets`, the check of every document, the advice, JUnit files and `recover --prompt`."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest
import tiny
from typer.testing import CliRunner

import splitaudit
from splitaudit import InputError
from splitaudit.cli.commands import app
from splitaudit.defenses.base import DefenseProperties
from splitaudit.report.overview import list_overview_sections
from splitaudit.report.status import list_channel_statuses

PSEUDONYMS = "pseudonymize:model=none"
DOCUMENT_COUNT = 500


class ShiftDigits:
    """An encoding that hides no digit from a server that knows it."""

    properties = DefenseProperties(acts_on="text")

    def apply(self, text, context):
        return re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), text)


def write_records(path, **replacements):
    cards = [str(4000_1111_2222_0000 + 7919 * index) for index in range(DOCUMENT_COUNT)]
    cards = [replacements.get(f"card_{index}", card) for index, card in enumerate(cards)]
    records = [{"text": f"pay {card} for Q{index:03}", "card": card} for index, card in enumerate(cards)]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def options(model, tmp_path):
    system = {"model": model, "cut": "1:3", "mode": "inference", "answer_tokens": 2, "documents": 12}
    return system | {"data": write_records(tmp_path / "cards.jsonl"), "policy": "secrets", "secret": {"card": "@card"}}


def get_codes(report):
    return [finding.code for finding in report.findings]


def count_junit_outcomes(path):
    root = ElementTree.parse(path).getroot()
    assert int(root.get("tests")) == len(root.findall(".//testcase")) > 10
    assert not re.search(r"4000111|pay ", path.read_text())
    return len(root.findall(".//failure")), len(root.findall(".//error"))


def run_advice(report, tmp_path):
    """Run the last suggested command, and return its exit code."""
    arguments = [*shlex.split(report.advice[-1].command)[1:], "--out", str(tmp_path / "advised")]
    return CliRunner().invoke(app, arguments, standalone_mode=False, catch_exceptions=False).return_value


def test_undefended_secrets_fail_and_the_advised_command_passes(options, tmp_path):
    report = splitaudit.audit(**options, junit=tmp_path / "ci" / "audit.xml")
    assert (report.verdict, get_codes(report)) == ("fail", ["secret-read"])
    assert report.summary.startswith("The server reads 12 of 12 tested secrets of the kind card.")
    assert count_junit_outcomes(tmp_path / "ci" / "audit.xml")[0] > 1
    assert run_advice(report, tmp_path) == 0


def test_pseudonyms_pass_and_the_result_says_that_the_other_text_is_read(options, tmp_path):
    report = splitaudit.audit(**options, defense=PSEUDONYMS, out=tmp_path / "run", junit=tmp_path / "audit.xml")
    assert (report.verdict, report.other_text_read) == ("pass", 1)
    assert dict(report.secrets["card"]) == {"present": 500, "tested": 500, "recovered": 0, "survived": 0}
    assert "The server reads 100% of the other text" in report.summary
    assert count_junit_outcomes(tmp_path / "audit.xml") == (0, 0)
    assert list_channel_statuses(report)[0].label == "leaks"
    assert splitaudit.verify(tmp_path / "run").ok
    rerun = splitaudit.audit(**options | {"policy": "text"}, defense=PSEUDONYMS, out=tmp_path / "run")
    assert "text-recovered" in get_codes(rerun)


@pytest.mark.parametrize("policy", ["text", "secrets"])
@pytest.mark.parametrize("missed_card", ["4000/1111/2222/9999", "4000111122229/999"])
def test_one_secret_outside_the_sample_that_survives_in_whole_or_in_part_fails(options, policy, missed_card):
    write_records(options["data"], card_321=missed_card)
    report = splitaudit.audit(**options | {"policy": policy}, defense=PSEUDONYMS, only="forward")
    assert report.channels["forward"].readings[0].recovered["card"].hits == 0
    assert (report.secrets["card"].recovered, report.secrets["card"].survived) == (1, 1)
    assert report.verdict == "fail" and "secret-survived" in get_codes(report)


def test_declared_secret_does_not_feed_the_detector_and_the_advised_pattern_passes(options, tmp_path, monkeypatch):
    options["secret"] |= {"order": r"Q\d+"}
    report = splitaudit.audit(**options, defense=PSEUDONYMS)
    assert get_codes(report) == ["secret-survived"] and "500 of 500 secrets of the kind order" in report.summary
    assert "Q" not in report.advice[0].command.partition("order=")[2]
    assert "replace PATTERN" in report.advice[0].text
    _, tested, untested = map(" ".join, list_overview_sections(report).values())
    assert "message sizes;" in tested and "the time between steps" in untested
    monkeypatch.chdir(tmp_path)
    (tmp_path / "patterns.txt").write_text(r"Q\d+")
    report.advice[0].command = report.advice[0].command.replace("PATTERN", r"'Q\d+'")
    assert run_advice(report, tmp_path) == 0


def test_secret_across_two_windows_counts_as_surviving(options):
    options["data"].write_text("".join(f"{'x' * 38}{index} 4000111122220000 {'y' * 40}\n" for index in range(8)))
    options |= {"data": options["data"].rename(options["data"].with_suffix(".txt")), "secret": {"card": r"\d{16}"}}
    report = splitaudit.audit(**options, defense=PSEUDONYMS, only="forward")
    assert (report.setup.documents.windowed, report.secrets["card"].survived) == (8, 8)


def test_too_few_documents_for_the_secret_limit_are_inconclusive(options, tmp_path):
    report = splitaudit.audit(**options, defense=PSEUDONYMS, secret_limit="card=0.1", junit=tmp_path / "audit.xml")
    assert (report.verdict, get_codes(report)) == ("inconclusive", ["too-few-secrets"])
    assert "3,838 documents" in report.findings[0].remedy
    assert count_junit_outcomes(tmp_path / "audit.xml") == (0, 1)


def test_text_defense_that_only_encodes_a_secret_cannot_pass(options):
    report = splitaudit.audit(**options, defense=ShiftDigits(), secret_limit="card=90", utility_limit=99)
    assert report.secrets["card"].recovered == 0
    assert report.verdict == "inconclusive" and "attack-not-adapted" in get_codes(report)


def test_sweep_recommends_pseudonyms_under_the_secrets_policy(options, tmp_path):
    lines = [f"{key} = {json.dumps(value, default=str)}" for key, value in options.items() if key != "secret"]
    lines += ['secret = "card=@card"', 'only = "forward"', "[grid]", f'defense = ["none", "{PSEUDONYMS}"]']
    (tmp_path / "study.toml").write_text("\n".join(lines))
    result = splitaudit.sweep(tmp_path / "study.toml", out=tmp_path / "sweep")
    assert result.recommended.labels == {"defense": PSEUDONYMS}
    assert "100.0% of the text outside the declared secrets" in result.summary


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"secret": None}, "declare one with --secret"),
        ({"secret_limit": "cards=2"}, "names cards"),
        ({"secret_limit": "card=many"}, "--secret-limit"),
    ],
)
def test_invalid_policy_is_an_input_error(options, changes, message):
    with pytest.raises(InputError, match=message):
        splitaudit.audit(**options | changes)


def test_junit_never_replaces_another_file(options):
    content = options["data"].read_bytes()
    with pytest.raises(InputError, match="not a JUnit file"):
        splitaudit.audit(**options, junit=options["data"])
    assert options["data"].read_bytes() == content


@pytest.mark.parametrize(
    ("defense", "pattern"),
    [("none", r"to ada@x\.org\\x1b"), ("flip-signs", r"to ada@x\.org\\x1b"), (PSEUDONYMS, r"to \w+@example\.\w+\\x1b")],
)
def test_recover_prints_a_prompt_beside_what_is_read_without_the_template(tmp_path, defense, pattern):
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.build_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}</>{% endfor %}"
    tokenizer.save_pretrained(model)
    arguments = ["recover", "--model", model, "--cut", "2", "--prompt", "to ada@x.org\x1b", "--defense", defense]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert re.fullmatch(rf"You wrote: +to ada@x\.org\\x1b\nThe server reads: {pattern}\n", output)
