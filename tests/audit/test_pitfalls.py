"""Common mistakes in split systems. Other such cases are tested with the feature that they concern."""

import json

import pytest
import tiny
import torch
from tokenizers.processors import TemplateProcessing

import splitaudit
from splitaudit import InputError
from splitaudit.audit import runner
from splitaudit.capture.truth_reader import read_truth
from splitaudit.capture.view import View
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.synthetic import generate_random_sentences

INPUT_IDS = tiny.draw_token_ids(32, 16, seed=3)
WAIVERS = dict.fromkeys(CHANNELS[1:], "not under test")
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


def record_and_audit(directory, step, **record_options):
    with splitaudit.record(directory / "capture", **record_options) as capture:
        capture.add(**step)
    return splitaudit.audit(capture=directory / "capture", waive=WAIVERS)


def get_finding_codes(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_chat_template_adds_no_second_bos_and_is_not_scored(run_options, tmp_path, mode):
    model = tiny.save_model(tmp_path / "model")
    tokenizer = tiny.build_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save_pretrained(model)
    user_message = {"role": "user", "content": "user"}
    chats = [[user_message, {"role": "assistant", "content": f"n{index:03}"}] for index in range(40)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    options = run_options | {"model": model, "data": tmp_path / "chats.jsonl", "mode": mode, "only": "forward"}
    report = splitaudit.audit(**options, out=tmp_path / "run")
    truth = read_truth(View(tmp_path / "run/private/held-out.capture"))[0]
    assert truth.tokens[0] == 256 != truth.tokens[1]
    readings = [reading for reading in report.channels["forward"].readings if reading.traffic != "training"]
    assert sum(reading.recovered["tokens"].hits for reading in readings) == 16 * 8
    with pytest.raises(InputError, match="outside the chat template"):
        splitaudit.audit(**options, length=6)


def test_left_and_right_padding_give_equal_scores(tmp_path, model):
    lengths = 4 + torch.arange(32) % 12
    right_padded_mask = (torch.arange(16) < lengths[:, None]).long()
    left_padded_ids = torch.stack([row.roll(int(16 - length)) for row, length in zip(INPUT_IDS, lengths, strict=True)])
    rates = {}
    for side, input_ids, mask in (
        ("right", INPUT_IDS, right_padded_mask),
        ("left", left_padded_ids, right_padded_mask.flip(1)),
    ):
        rows = tiny.compute_traffic(tiny.build_model(), input_ids, 2, mask, (mask.cumsum(1) - 1).clamp_min(0))[
            "activation"
        ]
        step = {"activation": rows, "attention_mask": mask, "input_ids": input_ids}
        report = record_and_audit(tmp_path / side, step, model=model, cut=2)
        rates[side] = report.channels["forward"].readings[0].recovered
    assert rates["right"] == rates["left"]
    assert rates["right"]["tokens"].hits == lengths.sum()


def test_capture_from_another_model_is_flagged(tmp_path, model):
    rows = tiny.compute_traffic(tiny.build_model(seed=1), INPUT_IDS, 2)["activation"]
    report = record_and_audit(tmp_path, {"activation": rows, "input_ids": INPUT_IDS}, model=model, cut=2)
    assert report.verdict == "fail"
    assert "capture-mismatch" in {flag.code for flag in report.flags}


def test_capture_from_another_layer_is_flagged(tmp_path, model):
    rows = tiny.compute_traffic(tiny.build_model(), INPUT_IDS, 3)["activation"]
    report = record_and_audit(tmp_path, {"activation": rows, "input_ids": INPUT_IDS}, model=model, cut=1)
    assert report.verdict == "fail"
    assert any("block 3" in flag.trigger for flag in report.flags if flag.code == "capture-mismatch")


def test_documents_with_a_shared_prefix_are_fully_recovered(tmp_path, model):
    input_ids = torch.cat([INPUT_IDS[:1, :8].expand(32, -1), INPUT_IDS[:, 8:]], 1)
    rows = tiny.compute_traffic(tiny.build_model(), input_ids, 2)["activation"]
    report = record_and_audit(tmp_path, {"activation": rows, "input_ids": input_ids}, model=model, cut=2)
    assert (report.verdict, report.channels["forward"].readings[0].recovered["documents"].rate) == ("fail", 1)


def test_leak_in_activation_gradient_of_odd_batch_indices_is_detected(tmp_path):
    input_ids = tiny.draw_token_ids(200, 8) % 20
    noise = torch.randn(3, 200, 8, 16)
    leaking_gradient = torch.randn(20, 16)[input_ids].where(torch.arange(200)[:, None, None] % 2 == 1, noise[0])
    step = {
        "activation": noise[1],
        "response_grad": noise[2],
        "activation_grad": leaking_gradient,
        "input_ids": input_ids,
    }
    findings = record_and_audit(tmp_path, step).findings
    assert [finding.channel for finding in findings if finding.effect == "fail"] == ["gradient"]


def test_zero_gradient_in_the_last_row_is_not_a_leak(tmp_path):
    lengths = 3 + torch.arange(1500) % 6
    is_last = torch.arange(8) == lengths[:, None] - 1
    mask = torch.arange(8) < lengths[:, None]
    step = {"response_grad": torch.randn(1500, 8, 8) * ~is_last[..., None], "attention_mask": mask}
    report = record_and_audit(tmp_path, step | {"input_ids": (tiny.draw_token_ids(1500, 8) % 3).where(~is_last, 46)})
    assert report.channels["gradient"].readings and report.verdict == "inconclusive"


def test_gradient_norms_reveal_a_masked_prompt_under_small_noise(run_options, tmp_path):
    completions = generate_random_sentences(60)
    pairs = [{"prompt": "Q" * (3 + index % 9), "completion": text} for index, text in enumerate(completions)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    options = run_options | {"data": tmp_path / "pairs.jsonl", "cut": 2, "only": "gradient"}
    report = splitaudit.audit(**options, defense="noise:std=1e-9,on=response_grad")
    assert get_finding_codes(report) & {"zero-support", "norm-rank"} == {"norm-rank"}


def test_long_frames_are_probed_in_windows(tmp_path):
    input_ids = tiny.draw_token_ids(6, 1300) % 20
    report = record_and_audit(tmp_path, {"activation": torch.randn(20, 8)[input_ids], "input_ids": input_ids})
    tokens = report.channels["forward"].readings[0].recovered["tokens"]
    assert (tokens.hits, tokens.total) == (3 * 1300, 3 * 1300)


def test_active_channel_is_measured_with_replicas(run_options):
    report = splitaudit.audit(**run_options, mode="inference", answer_tokens=3, replicas=3, only="active")
    assert report.channels["active"].readings


def test_interrupted_rerun_leaves_no_report_and_archives_the_previous_one(run_options, tmp_path, monkeypatch):
    def raise_keyboard_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    options = run_options | {"only": "forward", "out": tmp_path}
    splitaudit.audit(**options)
    splitaudit.audit(**options)
    assert not (tmp_path / "earlier").exists()
    monkeypatch.setattr(runner, "run_target_system", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        splitaudit.audit(**options)
    assert not (tmp_path / "report.json").exists()
    assert splitaudit.verify(tmp_path / "earlier/1").verdict == "fail"
