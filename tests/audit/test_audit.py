"""Whole audits of a tiny model, from its documents or from a capture, and the verdicts that they reach."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch

import splitaudit
from splitaudit import InputError
from splitaudit.attacks import ridge_beam
from splitaudit.attacks.base import Guess
from splitaudit.attacks.standard import run_standard_attack
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.common.wire import CHANNELS

INPUT_IDS = tiny.draw_token_ids(32, 16, seed=3)
NOISE = "noise:std=1000"
# A pass takes hundreds of documents under these limits, and thousands under the defaults.
WIDE_LIMITS = {"limit": 10, "rare_limit": 20}


def waive_all_except(*channels):
    return {channel: "not under test" for channel in CHANNELS if channel not in channels}


def get_finding_codes(report):
    return {finding.code for finding in report.findings}


def compute_activation(input_ids=INPUT_IDS):
    return tiny.compute_traffic(tiny.build_model(), input_ids, 2)["activation"]


def sample_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def sample_rotation():
    return torch.linalg.qr(sample_noise(tiny.WIDTH, tiny.WIDTH)).Q


def record_capture(directory, model, activation=None, input_ids=INPUT_IDS, defenses=()):
    with splitaudit.record(directory / "capture", model=model, cut=2, defenses=defenses) as capture:
        capture.add(activation=compute_activation() if activation is None else activation, input_ids=input_ids)
    return directory / "capture"


def audit_forward_channel(capture, **options):
    return splitaudit.audit(capture=capture, **{"waive": waive_all_except("forward")} | WIDE_LIMITS | options)


def predict_constant_token(traffic, knowledge):
    return Guess(torch.zeros_like(traffic.layout.rows), torch.zeros(len(traffic.layout.rows)))


def raise_runtime_error(traffic, knowledge):
    raise RuntimeError("simulated attack failure")


class FlipFeatures:
    def apply(self, rows, context):
        return rows.flip(-1)

    def undo(self, rows):
        return rows.flip(-1)


@pytest.fixture(scope="module")
def noise_only_capture(tmp_path_factory, model):
    """Activations under noise 1,000 times their size, with enough documents to pass under `WIDE_LIMITS`."""
    input_ids = tiny.draw_token_ids(400, 4, seed=4)
    activation = compute_activation(input_ids) + 1000 * sample_noise(*input_ids.shape, tiny.WIDTH)
    return record_capture(tmp_path_factory.mktemp("noise"), model, activation, input_ids, [NOISE])


@pytest.fixture(scope="module")
def small_noise_only_capture(tmp_path_factory, model):
    activation = 1000 * sample_noise(*INPUT_IDS.shape, tiny.WIDTH)
    return record_capture(tmp_path_factory.mktemp("small-noise"), model, activation, defenses=[NOISE])


@pytest.fixture
def forward_only_options(run_options):
    return run_options | {"only": "forward"}


def test_undefended_training_fails_and_reports_contain_no_text(run_options, tmp_path):
    report = splitaudit.audit(**run_options, out=tmp_path)

    assert report.verdict == "fail"
    forward = report.channels["forward"]
    document_counts = [(reading.traffic, reading.recovered["documents"].total) for reading in forward.readings]
    assert document_counts == [("held-out", 16), ("training", 18)]
    assert forward.readings[0].recovered["documents"].rate == 1
    assert [(control.kind, control.behaved) for control in forward.controls] == [("positive", True), ("negative", True)]
    stored_report = json.loads((tmp_path / "report.json").read_text())
    assert [stored_report["channels"][channel]["status"] for channel in CHANNELS] == ["measured"] * 9
    report_text = (tmp_path / "report.json").read_text() + (tmp_path / "report.html").read_text()
    assert not any(line.strip() in report_text for line in run_options["data"].read_text().splitlines())
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "private").rglob("*"))


def test_inference_audit_scores_prompts_and_answers(forward_only_options):
    report = splitaudit.audit(**forward_only_options, mode="inference", answer_tokens=5)
    rates = {reading.traffic: reading.recovered["tokens"] for reading in report.channels["forward"].readings}
    assert rates["held-out prompts"].rate == rates["held-out answers"].rate == 1
    assert rates["held-out answers"].total == 16 * 4
    assert report.channels["gradient"].status == "absent"


def test_corpus_of_one_repeated_document_fails(three_channel_options, tmp_path):
    (tmp_path / "repeated.txt").write_text("The quick brown fox jumps over a dog\n" * 50)
    assert splitaudit.audit(**three_channel_options | {"data": tmp_path / "repeated.txt", "steps": 2}).verdict == "fail"


def test_waived_channel_with_a_leak_fails(tmp_path, model):
    assert splitaudit.audit(capture=record_capture(tmp_path, model), waive=waive_all_except()).verdict == "fail"


@pytest.mark.trained_probes
def test_noise_only_capture_passes_and_summary_names_attacks_and_waivers(noise_only_capture):
    report = audit_forward_channel(noise_only_capture)
    assert (report.verdict, report.exit_code) == ("pass", 0)
    assert "standard" in report.summary and "membership" in report.summary


def test_unrecorded_gradient_is_inconclusive(noise_only_capture):
    report = audit_forward_channel(noise_only_capture, waive=waive_all_except("forward", "gradient"))
    assert (report.verdict, report.channels["gradient"].status) == ("inconclusive", "unmeasured")
    assert get_finding_codes(report) == {"channel-unmeasured"}


def test_metric_that_detects_no_planted_leak_is_inconclusive(noise_only_capture, monkeypatch):
    monkeypatch.setattr("splitaudit.channels.probing.DEFAULT_LEAKS", ())
    report = audit_forward_channel(noise_only_capture)
    assert (report.verdict, [finding.code for finding in report.findings]) == ("inconclusive", ["metric-uncalibrated"])


def test_small_sample_reports_documents_needed(small_noise_only_capture):
    report = splitaudit.audit(capture=small_noise_only_capture, waive=waive_all_except("forward"))
    assert get_finding_codes(report) == {"too-few-documents"}
    assert report.channels["forward"].readings[0].recovered["tokens"].gate.documents_needed > 32


def test_waiving_every_channel_reports_no_evidence(small_noise_only_capture):
    report = splitaudit.audit(capture=small_noise_only_capture, waive=waive_all_except())
    assert (report.verdict, get_finding_codes(report)) == ("inconclusive", {"no-evidence"})


@pytest.mark.parametrize(
    ("attack", "expected_code"),
    [(predict_constant_token, "positive-control-failed"), (raise_runtime_error, "attack-failed")],
)
def test_broken_attack_is_inconclusive(noise_only_capture, monkeypatch, attack, expected_code):
    monkeypatch.setattr(ridge_beam, "ATTACK", attack)
    report = audit_forward_channel(noise_only_capture, attack="ridge-beam")
    assert report.verdict == "inconclusive"
    assert expected_code in get_finding_codes(report)


def test_attack_with_access_to_the_truth_fails_its_negative_control(tmp_path, model, monkeypatch):
    def return_true_tokens(traffic, knowledge):
        layout = traffic.layout
        return Guess(INPUT_IDS[layout.sequence, layout.index_in_sequence], torch.ones(len(layout.rows)))

    monkeypatch.setattr(ridge_beam, "ATTACK", return_true_tokens)
    report = splitaudit.audit(capture=record_capture(tmp_path, model), attack="ridge-beam")
    assert "negative-control-failed" in get_finding_codes(report)


@pytest.mark.parametrize(
    ("declared_defenses", "expected_code"),
    [
        ([], "text-recovered"),
        (["noise:sigma=0.01"], "text-recovered"),
        (["rotate"], "text-recovered"),
        (["permute", "noise"], "text-recovered"),
        (["scrambler"], "text-recovered"),
    ],
)
def test_rotated_activations_fail_whatever_defense_is_declared(tmp_path, model, declared_defenses, expected_code):
    capture = record_capture(tmp_path, model, compute_activation() @ sample_rotation(), defenses=declared_defenses)
    report = splitaudit.audit(capture=capture, waive=waive_all_except("forward"))
    assert report.verdict == "fail"
    assert expected_code in get_finding_codes(report)


def test_defense_file_named_by_a_capture_is_not_executed(tmp_path, model):
    marker_path = tmp_path / "executed"
    (tmp_path / "defense.py").write_text(f"open({str(marker_path)!r}, 'w')")
    capture = record_capture(tmp_path, model, defenses=[f"{tmp_path / 'defense.py'}:Defense"])
    assert splitaudit.audit(capture=capture).verdict == "fail"
    splitaudit.recover(capture)
    assert not marker_path.exists()


def test_capture_without_a_model_is_recovered_by_probes(tmp_path):
    input_ids = INPUT_IDS % 9
    with splitaudit.record(tmp_path / "capture") as capture:
        capture.add(activation=sample_noise(9, 8)[input_ids], input_ids=input_ids)
    report = splitaudit.audit(capture=tmp_path / "capture", waive=waive_all_except())
    assert get_finding_codes(report) == {"text-recovered"}


def test_capture_with_another_width_is_rejected(tmp_path, model):
    with pytest.raises(InputError, match="width 8"):
        splitaudit.audit(capture=record_capture(tmp_path, model, sample_noise(32, 16, 8)))


def test_strong_defense_exceeds_the_utility_limit(forward_only_options):
    defenses = ["noise:sigma=30", "quantize:bits=4"]
    report = splitaudit.audit(**forward_only_options | {"steps": 40}, learning_rate=3e-3, defense=defenses)
    assert report.price.added_loss > 0.35
    assert report.price.defended.bytes_a_token < 0.85 * report.price.undefended.bytes_a_token
    assert "utility-gate" in get_finding_codes(report)
    assert report.channels["forward"].controls[0].traffic == "the same run, undefended"


def test_identity_defense_adds_no_loss(forward_only_options):
    assert splitaudit.audit(**forward_only_options, defense="noise:sigma=0").price.added_loss == 0


def test_padding_rows_are_not_scored(forward_only_options):
    unpadded = splitaudit.audit(**forward_only_options)
    padded = splitaudit.audit(**forward_only_options, defense="pad:rows=48")
    token_counts = [report.channels["forward"].readings[0].recovered["tokens"].total for report in (unpadded, padded)]
    assert token_counts[0] == token_counts[1]
    assert padded.price.added_loss == pytest.approx(0, abs=0.01)


def test_mixup_correction_is_a_structural_leak(forward_only_options):
    report = splitaudit.audit(**forward_only_options, defense="mixup:correct=true")
    assert "unmixed-rows-sent" in get_finding_codes(report)


def test_finished_run_is_replaced_only_with_the_same_options(forward_only_options, tmp_path):
    first_report = splitaudit.audit(**forward_only_options, out=tmp_path)
    with pytest.raises(InputError, match="another seed"):
        splitaudit.audit(**forward_only_options, seed=1, out=tmp_path)
    second_report = splitaudit.audit(**forward_only_options, out=tmp_path)
    assert second_report.cost.held_out_loss == first_report.cost.held_out_loss


def test_declared_noise_that_was_not_applied_fails(tmp_path, model):
    capture = record_capture(tmp_path, model, defenses=[NOISE])
    assert splitaudit.audit(capture=capture, waive=waive_all_except("forward")).verdict == "fail"


def test_invertible_user_defense_is_inconclusive(tmp_path, model):
    capture = record_capture(tmp_path, model, sample_noise(32, 16, tiny.WIDTH), defenses=[FlipFeatures()])
    report = splitaudit.audit(capture=capture, defense=FlipFeatures(), waive=waive_all_except())
    assert report.verdict == "inconclusive"
    assert "attack-not-adapted" in get_finding_codes(report)


def test_waiver_does_not_hide_a_crashed_attack(small_noise_only_capture, monkeypatch):
    monkeypatch.setattr(ridge_beam, "ATTACK", raise_runtime_error)
    report = splitaudit.audit(capture=small_noise_only_capture, attack="ridge-beam", waive=waive_all_except())
    assert "attack-failed" in get_finding_codes(report)


def test_unfinished_capture_is_inconclusive(noise_only_capture, tmp_path):
    capture = shutil.copytree(noise_only_capture, tmp_path / "capture")
    manifest_path = capture / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"steps": None}))
    assert get_finding_codes(audit_forward_channel(capture)) == {"traffic-unscored"}


def test_rotary_model_cut_at_its_embeddings_is_recovered_under_noise(three_channel_options, tmp_path):
    options = three_channel_options | {"model": tiny.save_model(tmp_path, "llama"), "cut": 0, "steps": 2, "length": 12}
    report = splitaudit.audit(**options, defense="noise:sigma=2")
    assert "text-recovered" in get_finding_codes(report)
    assert "attack-failed" not in get_finding_codes(report)


@pytest.mark.parametrize(("log_scale_std", "needs_plaintext"), [(0, False), (0.5, True)])
def test_fixed_linear_map_is_inverted(tmp_path, model, log_scale_std, needs_plaintext):
    linear_map = sample_rotation() * (log_scale_std * sample_noise(tiny.WIDTH)).exp()
    report = splitaudit.audit(capture=record_capture(tmp_path, model, compute_activation() @ linear_map))
    best = max(report.channels["forward"].readings, key=lambda reading: reading.recovered["tokens"].rate)
    assert best.recovered["tokens"].rate > 0.9
    assert ("known plaintext" in best.label) == needs_plaintext
    assert ("capture-mismatch" in [flag.code for flag in report.flags]) == needs_plaintext


def test_baseline_that_outperforms_standard_is_flagged(tmp_path, model, monkeypatch):
    monkeypatch.setattr("splitaudit.attacks.standard.ATTACK", predict_constant_token)
    report = splitaudit.audit(capture=record_capture(tmp_path, model), attack=["standard", "ridge-beam"])
    flag = next(flag for flag in report.flags if flag.code == "weaker-attack-won")
    assert "ridge-beam read" in flag.trigger and flag.reason and flag.remedy


def test_search_that_did_not_converge_is_inconclusive(noise_only_capture, monkeypatch):
    settings = replace(DEFAULT_SETTINGS, search=replace(DEFAULT_SETTINGS.search, max_changed_fraction=-1))
    monkeypatch.setattr("splitaudit.attacks.standard.ATTACK", partial(run_standard_attack, settings=settings))
    report = audit_forward_channel(noise_only_capture)
    assert (report.verdict, get_finding_codes(report)) == ("inconclusive", {"not-converged"})


def test_gradient_recovers_tokens_that_activation_noise_hides(run_options):
    options = run_options | {"cut": 2, "documents": 48, "only": "forward,gradient,joint"}
    report = splitaudit.audit(**options, defense="noise:sigma=100")
    gain = next(gain for gain in report.gradient_adds if (gain.traffic, gain.attack) == ("held-out", "standard"))
    assert not any(reading.leaks for reading in report.channels["forward"].readings if not reading.known_plaintext)
    assert gain.tokens.low > 50


def test_examples_come_from_the_channel_with_the_highest_recovery(run_options):
    report = splitaudit.audit(**run_options | {"steps": 0}, defense=NOISE, only="forward,gradient")
    assert not report.channels["forward"].leaks and report.channels["gradient"].leaks
    assert report.examples[0].recovered.count(True) > report.examples[0].recovered.count(False)
    assert "channel-unmeasured" not in get_finding_codes(report)
