"""Split training gives the model that plain training does, in one process and over TLS."""

import json
import time
import weakref

import pytest
import tiny
import torch
from loopback import start_command, start_server
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import splitaudit
from splitaudit import InputError
from splitaudit.config.objects import DataConfig, SystemConfig
from splitaudit.config.options import TrainOptions
from splitaudit.defenses.noise import Noise
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.parts import find_blocks
from splitaudit.runtime import deployment, jobs
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.jobs import draw_training_partition
from splitaudit.runtime.optimizer import add_adapters
from splitaudit.runtime.protocol import TrainingConfig


def train_unsplit(options):
    options, model = TrainOptions(**options, out="unused"), AutoModelForCausalLM.from_pretrained(options["model"])
    if options.tune == "lora":
        add_adapters(model, TrainingConfig(tune="lora"))
    for name, weights in model.named_parameters():
        weights.requires_grad &= options.tune != "server" or ".1." in name or ".2." in name
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    documents = draw_training_partition(
        SystemConfig.from_options(options), DataConfig.from_options(options), tiny.build_tokenizer()
    )
    losses = []
    for start in range(0, len(documents.training), options.batch):
        batch = Batch.from_documents(documents.training[start : start + options.batch], "cpu")
        loss = model.eval()(batch.input_ids, attention_mask=batch.mask, labels=batch.labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize("tune", ["all", "server", "lora"])
def test_tls_one_process_and_unsplit_training_agree(run_options, keys, tmp_path, family, tune):
    run_options |= {
        "model": tiny.save_model(tmp_path / "base", family),
        "tune": tune,
        "dropout": False,
        "learning_rate": 1e-3,
    }
    losses, expected = train_unsplit(run_options)
    local = splitaudit.train(**run_options, out=tmp_path / "local")
    with start_server(run_options["model"], keys) as remote:
        splitaudit.train(**run_options, **remote, out=tmp_path / "tls")

    assert local.losses == pytest.approx(losses, abs=1e-4)
    assert json.loads((tmp_path / "tls/train.json").read_text())["losses"] == pytest.approx(losses, abs=1e-4)
    saved = (AutoPeftModelForCausalLM if tune == "lora" else AutoModelForCausalLM).from_pretrained(
        tmp_path / "tls/model"
    )
    ids = tiny.draw_token_ids(2, 9)
    torch.testing.assert_close(saved(input_ids=ids).logits, expected(ids).logits, atol=1e-3, rtol=0)


def test_the_loss_ignores_the_prompt(run_options, tmp_path):
    (tmp_path / "pair.jsonl").write_text('{"prompt": "question? ", "completion": "yes"}')
    options = run_options | {"data": tmp_path / "pair.jsonl", "batch": 1, "dropout": False}
    ids = tiny.build_tokenizer()("question? yes", return_tensors="pt").input_ids
    expected = tiny.build_model()(ids, labels=ids.where(torch.arange(13) >= 10, -100)).loss.item()
    assert splitaudit.train(**options, out=tmp_path / "out").losses[0] == pytest.approx(expected, abs=1e-5)


class TorchNoise:
    def apply(self, rows, context):
        return rows + torch.randn_like(rows)


@pytest.mark.parametrize("defense", ["noise", TorchNoise()])
def test_noise_never_comes_from_the_seed(run_options, tmp_path, defense):
    first, second = (splitaudit.train(**run_options, defense=defense, out=tmp_path / name).losses for name in "ab")
    assert first[0] != second[0]


@pytest.mark.parametrize("options", [{"tune": "lora"}, {"defense": ["mixup", "noise"]}])
def test_a_longer_run_resumes_where_the_shorter_ended(run_options, tmp_path, options):
    run_options |= options | {"learning_rate": 1e-3}
    splitaudit.train(**run_options | {"steps": 3}, out=tmp_path / "a")
    (tmp_path / "b/private").mkdir(parents=True)
    for name in ("private/secret", "run.json"):
        (tmp_path / "b" / name).write_bytes((tmp_path / "a" / name).read_bytes())
    resumed, uninterrupted = (splitaudit.train(**run_options, out=tmp_path / name) for name in "ab")
    assert (resumed.resumed_at, uninterrupted.resumed_at) == (3, 0)
    assert resumed.losses == uninterrupted.losses
    with pytest.raises(InputError, match="another batch"):
        splitaudit.train(**run_options | {"batch": 2}, out=tmp_path / "a")


def test_either_side_can_be_killed_and_the_same_command_resumes(run_options, keys, tmp_path, monkeypatch):
    run_options |= {"steps": 200, "batch": 1, "checkpoint_every": 20, "defense": ["learned-noise:width=8", "mid"]}
    client = run_options | {"keys": keys / "client", "out": tmp_path / "run"}
    server = {"model": run_options["model"], "cut": run_options["cut"], "keys": keys / "server", "port": 0}

    def wait_for_a_new_checkpoint(process):
        before, deadline = {*client["out"].glob("private/checkpoint-*")}, time.monotonic() + 120
        while not {*client["out"].glob("private/checkpoint-*")} - before:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)

    with start_command("serve", server) as serve:
        client["server"] = serve.stdout.readline().split()[2].rstrip(".")
        with start_command("train", client) as train:
            wait_for_a_new_checkpoint(train)
        assert "opened" in serve.stdout.readline()
        assert "lost its client" in serve.stdout.readline()
        with start_command("train", client) as train:
            wait_for_a_new_checkpoint(train)
            serve.kill()
            output = train.communicate(timeout=60)[0]
    assert train.returncode == 2
    assert "Lost the connection" in output and "Traceback" not in output

    with start_server(run_options["model"], keys) as remote:
        resumed = splitaudit.train(**client | remote)
    assert resumed.resumed_at >= 40
    key = (client["out"] / "private" / "secret").read_bytes()
    monkeypatch.setattr(jobs, "_load_or_create_secret", lambda path: SecureGenerator(key))
    uninterrupted = splitaudit.train(**run_options | {"checkpoint_every": 200}, out=tmp_path / "whole")
    assert resumed.losses == pytest.approx(uninterrupted.losses, abs=1e-5)


def test_a_rerun_with_other_settings_never_reuses_the_noise(run_options, tmp_path, monkeypatch):
    draws = []

    def interrupt(secret, like):
        draws.append(secret.uniform(4).tolist())
        raise KeyboardInterrupt

    monkeypatch.setattr(SecureGenerator, "normal_like", interrupt)
    for defense in (Noise(sigma=1), Noise(sigma=1), Noise(sigma=2)):
        with pytest.raises(KeyboardInterrupt):
            splitaudit.train(**run_options, defense=defense, out=tmp_path)
    assert draws[0] == draws[1] != draws[2]


def corrupt_responses(factor):
    def change(server):
        server.model.register_forward_hook(lambda _, args, response: response * factor)

    return change


@pytest.mark.parametrize("factor", [1.5, torch.nan])
def test_one_faulty_replica_of_three_is_flagged_and_outvoted(run_options, keys, tmp_path, factor):
    model = run_options["model"]
    with (
        start_server(model, keys, change=corrupt_responses(factor)) as bad,
        start_server(model, keys) as b,
        start_server(model, keys) as c,
    ):
        servers = [remote["server"] for remote in (bad, b, c)]
        guarded = splitaudit.train(**run_options, server=servers, keys=b["keys"], out=tmp_path / "three")
    honest = splitaudit.train(**run_options, out=tmp_path / "one")
    assert [(flag.server, flag.step) for flag in guarded.replica_flags] == [(bad["server"], 0)]
    assert guarded.losses == honest.losses
    assert (guarded.model / "model.safetensors").read_bytes() == (honest.model / "model.safetensors").read_bytes()


def test_training_stops_when_no_majority_agrees(run_options, keys, tmp_path):
    model = run_options["model"]
    with (
        start_server(model, keys, change=corrupt_responses(2)) as a,
        start_server(model, keys, change=corrupt_responses(3)) as b,
        start_server(model, keys) as c,
        pytest.raises(InputError, match="no majority"),
    ):
        splitaudit.train(**run_options, server=[remote["server"] for remote in (a, b, c)], keys=c["keys"], out=tmp_path)


def test_server_view_aligns_with_client_truth(run_options, keys, tmp_path):
    with start_server(run_options["model"], keys, record=tmp_path / "seen") as remote:
        splitaudit.train(**run_options, **remote, defense="quantize:bits=8", out=tmp_path / "train")
        prompts = {
            "prompt": ["Dear Ann, the code is", "Hello"],
            "answer_tokens": 9,
            "model": run_options["model"],
            "cut": "1:3",
        }
        answers = splitaudit.generate(**prompts, **remote, out=tmp_path / "generate")
    assert answers == splitaudit.generate(**prompts)
    assert not list((tmp_path / "seen").rglob("truth"))

    trained = splitaudit.audit(capture=tmp_path / "seen", truth=tmp_path / "train")
    assert trained.setup.defenses == ["quantize:bits=8"]
    assert trained.channels["forward"].readings[0].recovered["tokens"].rate > 0.9
    gradients = splitaudit.audit(capture=tmp_path / "seen", truth=tmp_path / "train", only="gradient")
    assert gradients.channels["gradient"].readings[0].recovered["documents"].total == 18
    generated = splitaudit.audit(capture=tmp_path / "seen", truth=tmp_path / "generate")
    assert [reading.recovered["tokens"].hits for reading in generated.channels["forward"].readings] == [26, 16]


def test_each_remote_side_converts_only_its_own_blocks(run_options, keys, tmp_path):
    run_options |= {"dtype": "bfloat16", "tune": "lora", "cut": "2:3"}
    system = SystemConfig.from_options(TrainOptions(**run_options, out="unused"))
    for holder, expected in (("server", [True, False, True, False]), ("client", [True, True, False, True])):
        blocks = find_blocks(deployment.load_split_model(system, holder)[0])
        assert [next(block.parameters()).dtype == torch.bfloat16 for block in blocks] == expected
    with start_server(run_options["model"], keys, "2:3", dtype="bfloat16") as remote:
        losses = splitaudit.train(**run_options | remote, out=tmp_path / "remote").losses
    assert losses == pytest.approx(splitaudit.train(**run_options, out=tmp_path / "local").losses, abs=1e-5)


def test_connected_client_holds_no_server_blocks(run_options, keys, monkeypatch):
    load, weight_references = deployment.load_split_model, []

    def watch(*arguments):
        model, server_block_range = load(*arguments)
        weight_references.extend(map(weakref.ref, find_blocks(model)[1:3].parameters()))
        return model, server_block_range

    with start_server(run_options["model"], keys) as remote:
        monkeypatch.setattr(deployment, "load_split_model", watch)
        with deployment.connect_client(
            SystemConfig.from_options(TrainOptions(**run_options, **remote, out="unused")), SecureGenerator()
        ):
            assert weight_references and not any(weights() is not None for weights in weight_references)
