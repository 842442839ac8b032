"""Recording a running model with `attach`."""

import resource
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from transformers import Trainer, TrainingArguments

import splitaudit
from splitaudit.capture.format import read_steps
from splitaudit.capture.view import View
from splitaudit.common.wire import MESSAGES

IDS = tiny.draw_token_ids(16, 12, seed=2)


def load_capture_steps(path, part="view"):
    return [step for _, step in read_steps(path, part)]


def train(tmp_path, name, lora=False, record=True, **arguments):
    model = tiny.build_model("qwen3")
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    arguments = TrainingArguments(
        tmp_path / "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **arguments,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
    with splitaudit.record(tmp_path / name, cut="1:3").attach(model) if record else nullcontext():
        trainer.train()
    return model


@pytest.mark.parametrize(
    "options", [{}, {"lora": True}, {"bf16": True}, {"lora": True, "gradient_checkpointing": True}]
)
def test_under_the_trainer_all_four_messages_are_recorded_and_no_weight_changes(tmp_path, options):
    plain, recorded = (train(tmp_path, "c", record=record, **options) for record in (False, True))
    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))
    assert [set(MESSAGES) <= step.keys() for step in load_capture_steps(tmp_path / "c")] == [True] * 6
    assert all(torch.equal(step["input_ids"], step["labels"]) for step in load_capture_steps(tmp_path / "c", "truth"))
    assert not any(
        module._forward_hooks or module._forward_pre_hooks
        for module in recorded.modules()
        if "Decoder" in type(module).__name__
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_capture(tmp_path, reentrant):
    train(tmp_path, "off")
    train(tmp_path, "on", gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    torch.testing.assert_close(load_capture_steps(tmp_path / "on"), load_capture_steps(tmp_path / "off"))


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "bloom"])
def test_left_padding_is_read_however_the_family_counts_positions(tmp_path, family):
    model, mask = tiny.build_model(family), (torch.arange(12) >= torch.arange(16)[:, None] % 5).long()
    with splitaudit.record(tmp_path / "c", model=tiny.save_model(tmp_path / "m", family), cut=2).attach(model):
        model(IDS, attention_mask=mask, labels=IDS.where(mask.bool(), -100)).loss.backward()
    assert [line.token_ids for line in splitaudit.recover(tmp_path / "c")] == [
        row[retained].tolist() for row, retained in zip(IDS, mask.bool(), strict=True)
    ]


def test_the_messages_are_those_of_the_cut_even_with_a_frozen_client(tmp_path):
    model, expected = tiny.build_model(), tiny.compute_traffic(tiny.build_model(), IDS, 2)
    model.requires_grad_(False).transformer.h[2].requires_grad_()
    with splitaudit.record(tmp_path / "c", cut=2).attach(model):
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close({name: load_capture_steps(tmp_path / "c")[0][name] for name in expected}, expected)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_cached_generation_is_one_sequence_with_its_answer_marked(tmp_path, family):
    running, model = tiny.build_model(family), tiny.save_model(tmp_path / "m", family)
    with splitaudit.record(tmp_path / "c", model=model, cut=2, mode="inference").attach(running):
        written = running.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4, do_sample=False)
    assert [line.token_ids for line in splitaudit.recover(tmp_path / "c")] == written[:, :-1].tolist()
    assert (load_capture_steps(tmp_path / "c", "truth")[0]["labels"] >= 0).sum(1).tolist() == [3] * 16


def test_custom_server_module_and_evaluation_passes_are_recorded(tmp_path):
    model = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 8), nn.Linear(8, 256))
    with splitaudit.record(tmp_path / "c").attach(model, server=model[1]):
        model(IDS).square().mean().backward()
        with torch.no_grad():
            model(IDS)
    view = View(tmp_path / "c")
    assert (view.rows["activation"], view.rows["response_grad"], view.manifest.is_complete) == (384, 192, True)
    assert torch.equal(load_capture_steps(tmp_path / "c", "truth")[1]["input_ids"], IDS)


def test_an_overflowed_gradient_stops_no_training_and_allows_no_pass(tmp_path, model):
    running = tiny.build_model()
    with (
        pytest.warns(match="in step 1 holds NaN"),
        splitaudit.record(tmp_path / "c", model=model, cut=2).attach(running),
    ):
        for scale in (1, torch.inf):
            (running(IDS, labels=IDS).loss * scale).backward()
    report = splitaudit.audit(capture=tmp_path / "c", waive={"response": "not under test"})
    assert "message-not-recorded" in {finding.code for finding in report.findings}


def test_arrays_of_any_layout_are_taken(tmp_path):
    rows = np.broadcast_to(np.arange(8.0)[::-1], (2, 3, 8))
    with splitaudit.record(tmp_path / "c") as capture:
        capture.add(activation=rows, input_ids=np.ones((2, 3), np.uint16))
    assert load_capture_steps(tmp_path / "c")[0]["activation"].tolist() == rows.tolist()


def test_a_killed_process_leaves_its_finished_shards(tmp_path):
    script = (
        "import os, sys, numpy, splitaudit\n"
        "capture = splitaudit.record(sys.argv[1])\n"
        "for _ in range(70): capture.add(activation=numpy.ones((1, 2, 4)))\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "c"]).returncode == -9
    assert len(View(tmp_path / "c")) == 64


def test_a_full_disk_loses_no_step(tmp_path):
    limits, capture = resource.getrlimit(resource.RLIMIT_FSIZE), splitaudit.record(tmp_path / "c")
    capture.add(activation=torch.ones(64, 64, 64))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            capture.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    capture.close()
    assert len(View(tmp_path / "c")) == 64


def test_the_rows_of_prompt_tuning_are_recorded_and_not_scored(tmp_path):
    model = get_peft_model(tiny.build_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with splitaudit.record(tmp_path / "c", cut=2).attach(model):
        model(input_ids=IDS, labels=IDS).loss.backward()
    (truth,) = load_capture_steps(tmp_path / "c", "truth")
    assert torch.equal(truth["input_ids"][~truth["template_rows"]], IDS.flatten())
