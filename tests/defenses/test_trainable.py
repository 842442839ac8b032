"""Trainable defenses: their optimization, their storage, and the attacker who is given them."""

import pytest
import tiny
import torch
from loopback import start_server
from safetensors.torch import load_file
from torch import nn

import splitaudit
from splitaudit import InputError
from splitaudit.config.registry import list_plugins
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime import jobs
from splitaudit.runtime.defense_weights import WEIGHTS_FILE

CATALOG = ["dchi", "dp-forward", "topk", "noise:distribution=laplace", "santext", "custext", "rantext"]
TRAINABLE = ["nopeek", "mid", "adversarial", "text-obfuscator", "learned-noise"]


class Offset(nn.Module):
    """Only its auxiliary loss depends on `target`, whose optimum is 3."""

    learning_rate = 0.2

    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(1)
        self.target = nn.Parameter(torch.zeros(()))
        self.step_count = nn.Buffer(torch.zeros(()))

    def forward(self, rows, context):
        self.step_count += self.training
        return rows + 1e-3 * self.layer(rows)

    def compute_loss(self, inputs, outputs, context):
        return (self.target - 3).square()


class TrainedRotation(nn.Module):
    """Starts as the identity, and its loss trains it into a fixed rotation."""

    learning_rate = 0.03

    def setup(self, model):
        self.matrix = nn.Parameter(torch.eye(model.hidden_size))
        self._target = SecureGenerator(b"target").rotation(model.hidden_size, model.hidden_size)

    def forward(self, rows, context):
        return rows @ self.matrix

    def compute_loss(self, inputs, outputs, context):
        return 100 * (self.matrix - self._target).square().sum()


@pytest.fixture
def fixed_secret(monkeypatch):
    monkeypatch.setattr(jobs, "_load_or_create_secret", lambda path: SecureGenerator(b"fixed"))


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("spec", CATALOG + TRAINABLE)
def test_catalog_defense_trains_and_generates_with_no_settings(run_options, tmp_path, spec, family):
    assert spec.partition(":")[0] in list_plugins("defense")
    run_options |= {"model": tiny.save_model(tmp_path / "base", family), "steps": 3, "dtype": "bfloat16"}
    result = splitaudit.train(**run_options, defense=spec, out=tmp_path / "run")
    assert all(0 < loss < 10 for loss in [*result.losses, result.held_out_loss])
    answers = splitaudit.generate(model=result.model, cut="1:3", prompt=["Hello", "Hi"], answer_tokens=3, defense=spec)
    assert len(answers) == 2


@pytest.mark.parametrize("tune", ["all", "server", "lora"])
def test_users_module_is_optimized_and_saved_with_the_model(run_options, tmp_path, tune):
    result = splitaudit.train(**run_options | {"steps": 60, "batch": 1}, tune=tune, defense=Offset(), out=tmp_path)
    weights = load_file(result.model / WEIGHTS_FILE)
    assert weights["0.target"] == pytest.approx(3, abs=0.3) and weights["0.step_count"] == 60
    assert max(result.losses) < 6


def test_losses_agree_over_tls_in_one_process_and_across_a_resume(run_options, keys, tmp_path, fixed_secret):
    run_options |= {"defense": ["santext", *TRAINABLE, Offset()], "learning_rate": 1e-3}
    local = splitaudit.train(**run_options, out=tmp_path / "local")
    with start_server(run_options["model"], keys) as remote:
        splitaudit.train(**run_options | remote | {"steps": 3}, out=tmp_path / "remote")
        resumed = splitaudit.train(**run_options | remote, out=tmp_path / "remote")
    assert resumed.resumed_at == 3
    assert [*resumed.losses, resumed.held_out_loss] == pytest.approx([*local.losses, local.held_out_loss], abs=1e-6)
    torch.testing.assert_close(*(load_file(result.model / WEIGHTS_FILE) for result in (resumed, local)))


def test_auxiliary_loss_trains_the_blocks_before_the_cut(run_options, tmp_path, fixed_secret):
    plain, weightless, weighted = (
        splitaudit.train(**run_options, defense=defense, learning_rate=1e-3, out=tmp_path / str(index)).losses
        for index, defense in enumerate([[], "nopeek:weight=0", "nopeek"])
    )
    assert plain == pytest.approx(weightless, abs=1e-6) and plain != pytest.approx(weighted, abs=1e-3)


def test_later_commands_load_the_trained_defense_from_the_model_directory(run_options, tmp_path, caplog):
    trained = splitaudit.train(**run_options | {"steps": 40, "batch": 1}, defense=TrainedRotation(), out=tmp_path)
    options = {"model": trained.model, "cut": "1:3", "prompt": "Hello there"}
    splitaudit.generate(**options, defense=TrainedRotation())
    with pytest.raises(InputError, match=r"does not fit mid \(it is of TrainedRotation"):
        splitaudit.generate(**options, defense="mid")
    assert not caplog.messages
    splitaudit.generate(**options | {"model": run_options["model"]}, defense="mid")
    assert "No training ran, so mid acts as it was constructed" in caplog.text
    options = run_options | {"model": trained.model, "mode": "inference", "only": "forward"}
    options["attack"] = ["standard", "ridge-beam"]
    report = splitaudit.audit(**options, defense=TrainedRotation())
    rates = {reading.label: reading.recovered["tokens"].rate for reading in report.channels["forward"].readings}
    assert (
        rates["standard (given the trained defense)"] > 0.95 and rates["ridge-beam (given the trained defense)"] < 0.2
    )
    assert "No training ran" not in " ".join(report.notes)


def test_standard_is_given_the_trained_defense_and_beats_a_blind_attack(run_options):
    options = run_options | {"steps": 40, "batch": 1, "only": "forward", "attack": ["standard", "ridge-beam"]}
    report = splitaudit.audit(**options, defense=TrainedRotation())
    standard, blind = (
        next(reading for reading in report.channels["forward"].readings if reading.attack == name)
        for name in options["attack"]
    )
    assert standard.recovered["tokens"].rate > 0.95 and blind.recovered["tokens"].rate < 0.2
    assert standard.label == "standard (given the trained defense)"
    assert "the public weights and the trained defense" in report.setup.attacker


def test_module_with_its_own_apply_is_a_plain_defense(run_options, tmp_path):
    class Halve(nn.Module):
        def apply(self, rows, context):
            return rows / 2

    plain, halved = (
        splitaudit.train(**run_options, defense=defense, out=tmp_path / str(index)).losses
        for index, defense in enumerate([[], Halve()])
    )
    assert plain != pytest.approx(halved, abs=1e-4)


def test_price_has_the_loss_of_the_model_without_the_servers_blocks(run_options, tmp_path):
    model = tiny.build_model()
    for block in model.transformer.h[1:3]:
        for layer in (block.attn.c_proj, block.mlp.c_proj):
            nn.init.zeros_(layer.weight)
    model.save_pretrained(tmp_path)
    tiny.build_tokenizer().save_pretrained(tmp_path)
    options = run_options | {"steps": 0, "only": "forward"}
    price = splitaudit.audit(**options, defense="noise:sigma=3").price
    expected = splitaudit.audit(**options | {"model": tmp_path}).cost.held_out_loss
    assert price.zero_response_loss == pytest.approx(expected, abs=1e-5)
    assert price.zero_response_loss != pytest.approx(price.undefended.held_out_loss, abs=1e-3)
    assert price.server_contribution == price.zero_response_loss - price.defended.held_out_loss
