"""The growing sample, and the declared secrets that decide whether it can pass."""

import random
import string

import pytest
import tiny
import torch

import splitaudit
from splitaudit.audit import sampling
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.partition import Partitioner, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.results.schema import Finding

WAIVERS = {channel: "not under test" for channel in CHANNELS if channel != "forward"}
NOISE = "noise:std=1000"
# A pass takes hundreds of documents under these limits, and thousands under the defaults.
WIDE_LIMITS = {"limit": 8, "rare_limit": 12}
FAILURE_CODES = ("text-recovered", "utility-gate")


def generate_lines(count, length):
    generator = random.Random(0)
    return ["".join(generator.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def list_looks(line_count, length, document_count=None, step_count=0):
    texts = [*map(Text, generate_lines(line_count, length))]
    partitioner = Partitioner(texts, tiny.build_tokenizer(), scan_corpus(texts, {}), SequenceFormat(1024), seed=0)
    return list(sampling.draw_looks(partitioner, document_count, step_count, batch_size=1))


def get_finding_codes(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize(
    ("length", "expected_counts"),
    [(8, [256, 1024, 1100]), (64, [64, 256, 1024, 1100]), (256, [20, 64, 256, 1024, 1100])],
)
def test_looks_are_sized_in_tokens_nested_and_share_the_error_rate(length, expected_counts):
    looks = list_looks(1100, length)
    assert [look.partition.usage.held_out for look in looks] == expected_counts
    assert all(
        look.partition.held_out == looks[-1].partition.held_out[: len(look.partition.held_out)] for look in looks
    )
    assert sum(look.error_rate_fraction for look in looks) == pytest.approx(1)


def test_explicit_document_count_gives_one_look_with_the_whole_error_rate():
    [look] = list_looks(400, 8, document_count=10, step_count=None)
    assert (look.partition.usage.held_out, look.step_count, look.error_rate_fraction) == (10, 128, 1)


def test_default_training_steps_grow_with_the_sample():
    assert [look.step_count for look in list_looks(1500, 128, step_count=None)[:3]] == [32, 128, 512]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ([], [False, False, False]),
        (["text-recovered", "too-few-documents"], [False, False, False]),
        (["too-few-documents"], [True, True, True]),
        (["too-few-documents", "partial-audit"], [True, False, False]),
        (["attack-not-adapted"], [False, False, False]),
        (["utility-gate"], [True, False, False]),
    ],
)
def test_sample_grows_only_while_the_verdict_is_undecided(codes, expected):
    findings = [
        Finding(code=code, effect="fail" if code in FAILURE_CODES else "inconclusive", message="", remedy="")
        for code in codes
    ]
    looks = list_looks(1500, 128, step_count=None)
    assert [look.needs_larger_sample(findings) for look in looks[:3]] == expected
    assert not looks[-1].needs_larger_sample(findings)


def test_clear_failure_stops_at_the_first_look(model, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(generate_lines(1000, 100)))
    report = splitaudit.audit(model=model, cut=2, data=tmp_path / "lines.txt", mode="inference", waive=WAIVERS)
    assert (report.verdict, report.setup.sampling.looks, report.setup.documents.held_out) == ("fail", 1, 41)


def test_sample_of_noise_only_traffic_grows_to_a_pass_that_verifies(model, tmp_path, monkeypatch):
    # The looks have 16, 64, 256 and then all 600 documents.
    monkeypatch.setattr(sampling, "TOKEN_BUDGETS", tuple(budget // 16 for budget in sampling.TOKEN_BUDGETS))
    (tmp_path / "lines.txt").write_text("\n".join(generate_lines(600, 6)))
    # The token gate is about 3.5 points with 256 documents, and about 1.5 with 600.
    limits = WIDE_LIMITS | {"limit": 2.5}
    options = {"mode": "inference", "answer_tokens": 0, "defense": NOISE, "utility_limit": 100, "waive": WAIVERS}
    report = splitaudit.audit(model=model, cut=2, data=tmp_path / "lines.txt", out=tmp_path / "out", **options | limits)
    assert (report.verdict, report.setup.sampling.looks, report.setup.documents.held_out) == ("pass", 4, 600)
    assert splitaudit.verify(tmp_path / "out").ok


@pytest.fixture(scope="module")
def mostly_noised_capture(tmp_path_factory, model):
    """600 documents and one with a key, all under noise, and one document with a PIN that is sent without noise."""
    lines = [*generate_lines(600, 6), "KEY771", "PIN441"]
    input_ids = torch.tensor(tiny.build_tokenizer()(lines).input_ids)
    activation = tiny.compute_traffic(tiny.build_model(), input_ids, 2)["activation"]
    activation[:-1] += 1000 * torch.randn(activation[:-1].shape, generator=torch.Generator().manual_seed(0))
    path = tmp_path_factory.mktemp("capture") / "capture"
    with splitaudit.record(path, model=model, cut=2, mode="inference", defenses=[NOISE]) as capture:
        capture.add(activation=activation, input_ids=input_ids)
    return path


def test_secret_that_was_recovered_once_or_never_tested_rules_out_a_pass(mostly_noised_capture, tmp_path):
    secrets = {"pin": r"PIN\d+", "key": r"KEY\d+", "card": r"\d{16}"}
    report = splitaudit.audit(capture=mostly_noised_capture, waive=WAIVERS, secret=secrets, out=tmp_path, **WIDE_LIMITS)
    counts = {name: (secret.present, secret.tested, secret.recovered) for name, secret in report.secrets.items()}
    assert counts == {"pin": (1, 1, 1), "key": (1, 1, 0), "card": (0, 0, 0)}
    assert (report.verdict, get_finding_codes(report)) == ("inconclusive", {"secret-recovered", "secret-untested"})
    assert "PIN441" not in (tmp_path / "report.json").read_text() + (tmp_path / "report.html").read_text()
    assert splitaudit.verify(tmp_path).ok


def test_tested_secret_that_was_not_recovered_allows_a_pass(mostly_noised_capture):
    report = splitaudit.audit(capture=mostly_noised_capture, waive=WAIVERS, secret={"key": "KEY..."}, **WIDE_LIMITS)
    assert report.verdict == "pass"


def test_truncated_secret_is_present_and_untested(model, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(f"{line} PIN441" for line in generate_lines(12, 10)))
    options = {"steps": 0, "length": 8, "only": "forward", "secret": {"pin": r"PIN\d+"}}
    report = splitaudit.audit(model=model, cut=2, data=tmp_path / "lines.txt", **options)
    assert dict(report.secrets["pin"]) == {"present": 12, "tested": 0, "recovered": 0, "survived": None}
    assert "secret-untested" in get_finding_codes(report)
    assert report.setup.documents.truncated_secrets == {"pin": 12}


def test_repeated_epochs_and_experiments_count_each_secret_once(model, tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(f"{line} PIN441 PIN441" for line in generate_lines(8, 6)))
    report = splitaudit.audit(
        model=model, cut=2, data=tmp_path / "lines.txt", documents=3, steps=2, batch=2, secret={"pin": r"PIN\d+"}
    )
    assert dict(report.secrets["pin"]) == {"present": 16, "tested": 14, "recovered": 14, "survived": None}
