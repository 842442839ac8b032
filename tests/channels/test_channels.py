"""The six channels besides the messages themselves, and the calibration that a pass depends on."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch

import splitaudit
from splitaudit import InputError
from splitaudit.channels import probing
from splitaudit.channels.synthetic_leaks import PUBLISHED_LEAKS, SyntheticLeak
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.synthetic import generate_random_sentences

TOKEN_IDS = tiny.draw_token_ids(40, 16, seed=8)


def get_finding_codes(report, channel):
    return {finding.code for finding in report.findings if finding.channel == channel}


def compute_activations(token_ids):
    return tiny.compute_traffic(tiny.build_model(), token_ids, 2)["activation"]


def audit_steps(directory, steps, channels, **declaration):
    with splitaudit.record(directory / "capture", **declaration) as capture:
        for step in steps:
            capture.add(**step)
    return splitaudit.audit(capture=directory / "capture", only=channels)


def extract_scores(result):
    """Leave out the gates, whose error rate depends on the channel count, and training, which `only` skips."""
    hit_counts = [
        (
            reading.traffic,
            reading.label,
            {metric: (rate.hits, rate.total) for metric, rate in reading.recovered.items()},
        )
        for reading in result.readings
        if reading.traffic != "training"
    ]
    return hit_counts, [(separation.attack, separation.auc) for separation in result.separations]


@pytest.fixture(scope="module")
def undefended_options(model, data):
    return {"model": model, "cut": "1:3", "data": data, "steps": 6, "batch": 3, "documents": 16}


@pytest.fixture(scope="module")
def undefended_report(undefended_options):
    # The autouse fixture that removes the trained probes is function-scoped, so it runs after this one.
    with (
        patch.dict(probing.QUICK_SUITE.probes, probing.CLOSED_FORM_PROBES, clear=True),
        patch.dict(probing.CALIBRATION_PROBES, probing.CLOSED_FORM_PROBES, clear=True),
    ):
        return splitaudit.audit(**undefended_options)


def test_undefended_training_audit_measures_nine_channels_with_passing_controls(undefended_report):
    channels = undefended_report.channels
    assert [result.status for result in channels.values()] == ["measured"] * 9
    for name, result in channels.items():
        control_states = {(control.kind, control.behaved) for control in result.controls}
        # The activations already give the text, so a later inversion that leaks runs no controls.
        is_skipped = name in ("gradient", "joint", "active")
        assert control_states == (set() if is_skipped else {("positive", True), ("negative", True)}), name
    assert {"link", "canary", "frame-size", "match"} <= {finding.code for finding in undefended_report.findings}
    assert channels["server_state"].separations[0].exposure > 3
    assert [reading.traffic for reading in channels["active"].readings] == ["0.1x-perturbed"]


def test_gradient_is_sampled_once_the_text_is_read_unless_it_is_named(undefended_options):
    options = undefended_options | {"documents": 24, "steps": 0, "waive": dict.fromkeys(CHANNELS[3:], "not under test")}
    channels = splitaudit.audit(**options).channels
    named = splitaudit.audit(**options, only="forward,gradient").channels["gradient"]
    results = channels["forward"], channels["joint"], channels["gradient"], named
    assert [result.readings[0].recovered["documents"].total for result in results] == [24, 24, 16, 24]
    assert "--only gradient" in channels["gradient"].reason
    assert {(control.kind, control.behaved) for control in named.controls} == {("positive", True), ("negative", True)}


@pytest.mark.parametrize("channel", ["joint", "active", "history", "server_state"])
def test_channel_has_same_scores_alone_as_beside_other_channels(undefended_options, undefended_report, channel):
    hit_counts, aucs = extract_scores(splitaudit.audit(**undefended_options, only=channel).channels[channel])
    expected_hit_counts, expected_aucs = extract_scores(undefended_report.channels[channel])
    assert hit_counts or aucs
    # Alone, `active` tries all three amplitudes.
    assert hit_counts[: len(expected_hit_counts)] == expected_hit_counts
    assert len(hit_counts) == len(expected_hit_counts) * (3 if channel == "active" else 1)
    assert aucs == expected_aucs


def test_response_channel_recovers_generated_answers_but_not_prompts(run_options):
    report = splitaudit.audit(**run_options, mode="inference", answer_tokens=6, only="response")
    rates = {reading.traffic: reading.recovered["tokens"].rate for reading in report.channels["response"].readings}
    assert rates["held-out answers"] > 0.95 > 0.3 > rates["held-out prompts"]


def test_history_recovers_more_from_averaged_repeats_than_from_one_frame(tmp_path, model):
    activations = compute_activations(TOKEN_IDS)
    torch.manual_seed(0)
    noisy_repeats = (activations + 1.5 * activations.std() * torch.randn_like(activations) for _ in range(8))
    steps = ({"activation": repeat, "input_ids": TOKEN_IDS} for repeat in noisy_repeats)
    report = audit_steps(tmp_path, steps, "forward,history", model=model, cut=2, defenses=["noise:sigma=1.5"])
    single_rate = report.channels["forward"].readings[0].recovered["tokens"]
    averaged_rate = report.channels["history"].readings[0].recovered["tokens"]
    assert report.channels["history"].separations[0].auc.value > 0.99
    assert averaged_rate.low > single_rate.high


def test_history_does_not_average_texts_that_differ_in_one_token(tmp_path, model):
    token_ids = torch.cat([TOKEN_IDS, TOKEN_IDS.index_fill(1, torch.tensor(TOKEN_IDS.shape[1] - 2), 7)])
    step = {"activation": compute_activations(token_ids), "input_ids": token_ids}
    report = audit_steps(tmp_path, [step] * 3, "history", model=model, cut=2)
    assert report.channels["history"].readings[0].recovered["documents"].rate == 1


def test_history_links_repeats_under_fresh_rotations(tmp_path):
    torch.manual_seed(0)
    rows = torch.randn(257, 16)[TOKEN_IDS]
    rotated_repeats = (rows[:, torch.randperm(16)] @ torch.linalg.qr(torch.randn(40, 16, 16)).Q for _ in range(3))
    steps = ({"activation": repeat, "input_ids": TOKEN_IDS} for repeat in rotated_repeats)
    assert "link" in get_finding_codes(audit_steps(tmp_path, steps, "history"), "history")


def test_metadata_finds_no_length_leak_under_padding(run_options, undefended_report):
    padded_report = splitaudit.audit(**run_options, defense=["pad:rows=48"], only="metadata")
    assert get_finding_codes(undefended_report, "metadata") == {"frame-size"}
    assert get_finding_codes(padded_report, "metadata") == set()
    assert padded_report.channels["metadata"].separations[0].auc.value == 0.5


def test_metadata_finds_timing_leak_under_padding(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 16, 120)
    arrival_times = 1.8e9 + lengths.cumsum() / 100
    steps = (
        {
            "activation": torch.randn(1, 16, 4),
            "input_ids": token_ids[None],
            "real_rows": np.arange(16)[None] < length,
            "arrived": arrival_time,
        }
        for token_ids, length, arrival_time in zip(tiny.draw_token_ids(120, 16), lengths, arrival_times, strict=True)
    )
    report = audit_steps(tmp_path, steps, "metadata", defenses=["pad:rows=16"])
    assert get_finding_codes(report, "metadata") == {"timing"}


def test_membership_leaks_under_noise_that_prevents_token_recovery(tmp_path, model):
    token_ids = tiny.draw_token_ids(200, 64, seed=9)
    activations = compute_activations(token_ids)
    step = {"activation": activations + 12 * activations.std() * torch.randn_like(activations), "input_ids": token_ids}
    report = audit_steps(tmp_path, [step], "forward,membership", model=model, cut=2, defenses=["noise:sigma=12"])
    assert report.channels["forward"].readings[0].recovered["tokens"].rate < 0.03
    assert report.channels["membership"].separations[0].true_positive_rate > 0.05
    assert "match" in get_finding_codes(report, "membership")


def test_membership_measures_named_property_and_rejects_missing_column(run_options, tmp_path):
    records = [
        {"text": sentence.upper() if index % 3 else sentence, "Loud": index % 3 > 0}
        for index, sentence in enumerate(generate_random_sentences(90))
    ]
    data_path = tmp_path / "records.jsonl"
    data_path.write_text("\n".join(map(json.dumps, records)))
    options = run_options | {"data": data_path, "documents": 60, "only": "membership"}
    assert "property" in get_finding_codes(splitaudit.audit(**options, property="loud"), "membership")
    with pytest.raises(InputError, match="no column 'quiet'"):
        splitaudit.audit(**options, property="quiet")


def test_membership_result_is_retained_when_property_is_unmeasurable(run_options, tmp_path):
    data_path = tmp_path / "records.jsonl"
    records = [{"text": sentence, "loud": index == 0} for index, sentence in enumerate(generate_random_sentences(60))]
    data_path.write_text("\n".join(map(json.dumps, records)))
    report = splitaudit.audit(**run_options | {"data": data_path, "documents": 30}, only="membership", property="loud")
    result = report.channels["membership"]
    assert [separation.attack for separation in result.separations] == ["match"]
    assert result.status == "measured"
    assert "--property" in result.reason


def test_capture_audit_gives_reason_for_each_unmeasured_channel(tmp_path, model):
    with splitaudit.record(tmp_path / "capture", model=model, cut=2) as capture:
        capture.add(activation=compute_activations(TOKEN_IDS), input_ids=TOKEN_IDS)
    channels = splitaudit.audit(capture=tmp_path / "capture").channels
    reasons = {name: result.reason for name, result in channels.items() if result.status == "unmeasured"}
    assert reasons.keys() == {"gradient", "joint", "response", "history", "server_state", "active"}
    assert "`response`" in reasons["response"]
    assert "epoch" in reasons["history"]
    assert "--model" in reasons["active"]


def test_default_calibration_ends_at_the_smallest_leak_that_every_metric_detects(tmp_path):
    with splitaudit.record(tmp_path / "capture") as capture:
        activation = torch.randn(600, 16, 16, generator=torch.Generator().manual_seed(0))
        capture.add(activation=activation, input_ids=tiny.draw_token_ids(600, 16) % 40)
    report = splitaudit.audit(capture=tmp_path / "capture", only="forward", limit=10, rare_limit=20)
    result = report.channels["forward"]
    assert [point.coverage for point in result.calibration] == [0.02, 0.1]
    assert result.smallest_detected.keys() >= {"tokens", "rare_tokens"}


def test_published_calibration_effect_grows_with_leak_size_and_falls_with_rotation(tmp_path):
    with splitaudit.record(tmp_path / "capture") as capture:
        capture.add(activation=torch.randn(400, 16, 16), input_ids=tiny.draw_token_ids(400, 16) % 40)
    report = splitaudit.audit(capture=tmp_path / "capture", calibration="published", only="forward")
    calibration = report.channels["forward"].calibration
    points = {SyntheticLeak(point.coverage, point.amplitude, point.rotating): point for point in calibration}
    assert tuple(points) == PUBLISHED_LEAKS
    assert len(calibration) == 19
    ascending_leaks = (SyntheticLeak(0), SyntheticLeak(0.3), SyntheticLeak(1, 0.5), SyntheticLeak(1))
    effects = [points[leak].effects["tokens"] for leak in ascending_leaks]
    assert effects == sorted(effects)
    assert effects[-1] > 90
    assert not points[SyntheticLeak(0)].detected
    assert points[SyntheticLeak(1)].detected == ["auc", "cross_entropy", "rare_tokens", "tokens"]
    assert points[SyntheticLeak(1, rotating=True)].effects["tokens"] < 20


def test_membership_skips_a_first_window_that_all_documents_share(model, tmp_path):
    (tmp_path / "long.txt").write_text(
        "\n".join("Dear customer, " * 9 + text[:90] for text in generate_random_sentences(32))
    )
    options = {"mode": "inference", "answer_tokens": 0, "only": "membership", "documents": 32}
    result = splitaudit.audit(model=model, cut=2, data=tmp_path / "long.txt", **options).channels["membership"]
    assert result.separations[0].auc.value == 1 and result.leaks
