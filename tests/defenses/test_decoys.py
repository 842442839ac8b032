"""The latent system and its decoys, on a tiny random Qwen3."""

import json

import numpy as np
import pytest
import tiny
import torch
from loopback import start_server

import splitaudit
from splitaudit import InputError
from splitaudit.attacks.model_free.networks import _max_pool_neighbors
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.synthetic import generate_random_sentences
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models import hidden_state_cache
from splitaudit.models.equivariant import EquivariantServerModel


@pytest.fixture(scope="module")
def latent_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("latent")
    (directory / "prose.txt").write_text("\n".join(generate_random_sentences(400, seed=1)))
    model = tiny.save_model(directory / "model", "qwen3")
    return {"model": model, "cut": "1:3", "data": directory / "prose.txt", "steps": 120, "documents": 96, "length": 32}


def audit_message_channels(**options):
    return splitaudit.audit(**options, waive=dict.fromkeys(CHANNELS[3:], "not under test"))


def get_separations(report):
    return {
        separations.attack: separations for result in report.channels.values() for separations in result.separations
    }


def get_finding_codes(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize(("radial", "weights"), [(True, 161), (False, 113)])
def test_the_server_commutes_with_rotation_and_order(radial, weights):
    torch.manual_seed(0)
    server, rows, mask = EquivariantServerModel(radial), torch.randn(2, 20, 16), torch.ones(2, 20)
    assert sum(map(torch.numel, server.parameters())) == weights
    for value in server.parameters():
        value.data += 2 * torch.randn_like(value)
    rotation, order = torch.linalg.qr(torch.randn(16, 16)).Q, torch.randperm(20)
    scale = torch.ones(20, 1) if radial else torch.rand(20, 1) + 0.2
    plain = server(rows, attention_mask=mask)
    assert not torch.allclose(torch.cosine_similarity(plain, rows, -1), torch.ones(2, 20), atol=1e-3)
    transformed = server(scale * rows[:, order] @ rotation, attention_mask=mask)
    torch.testing.assert_close(transformed, scale * plain[:, order] @ rotation, atol=1e-4, rtol=1e-4)


def test_leaky_decoys_are_identified_in_every_frame(latent_options):
    report = audit_message_channels(**latent_options, preset="leaky-decoys")
    separations = get_separations(report)
    assert report.verdict == "fail"
    assert separations["zero-support"].exact == separations["zero-support"].count == 120 + 96
    assert {"zero-support", "norm-rank", "replay", "learned-partition"} <= get_finding_codes(report)
    assert all(control.behaved for result in report.channels.values() for control in result.controls)
    assert report.price.server_contribution == report.price.zero_response_loss - report.cost.held_out_loss != 0


def test_the_published_fix_hides_the_zeros_and_not_the_replay(latent_options):
    separations = get_separations(audit_message_channels(**latent_options, preset="leaky-decoys-with-fix"))
    assert (separations["zero-support"].exact, separations["zero-support"].auc.value) == (0, 0.5)
    assert separations["replay"].agreement > 0.97


def test_safe_decoys_cannot_be_told_apart(latent_options):
    report = audit_message_channels(**latent_options | {"steps": 200}, preset="safe-decoys")
    assert [abs(separations.auc.value - 0.5) < 0.02 for separations in get_separations(report).values()] == [True] * 4
    assert report.verdict == "inconclusive"


@pytest.mark.trained_probes
def test_the_probes_read_an_undefended_code_and_not_shuffled_labels(latent_options):
    report = audit_message_channels(**latent_options | {"steps": 1}, defense="latent")
    forward = report.channels["forward"]
    for reading in (r for r in forward.readings if (r.traffic, r.target) == ("held-out", "own")):
        assert reading.recovered["tokens"].rate > reading.recovered["tokens"].floor + 0.2
        assert "known plaintext" in reading.label
    assert all(control.behaved for control in forward.controls if control.kind == "negative")
    assert "text-recovered" in get_finding_codes(report)


def test_full_suite_has_nine_variants_and_an_ungated_oracle(tmp_path, monkeypatch):
    monkeypatch.setattr("splitaudit.attacks.model_free.probes.MAX_EPOCHS_BY_FAMILY", {})
    monkeypatch.setattr("splitaudit.attacks.model_free.probes.DEFAULT_MAX_EPOCHS", 1)
    monkeypatch.setattr("splitaudit.attacks.model_free.probes.MIN_STEPS_PER_EPOCH", 1)
    ids, real = tiny.draw_token_ids(60, 8) % 5, (torch.arange(8) < 6).expand(60, 8)
    next_token_rows = torch.nn.functional.one_hot(ids.roll(-1, 1), 8) + 0.1 * torch.randn(60, 8, 8)
    with splitaudit.record(tmp_path / "c") as capture:
        capture.add(activation=torch.randn(60, 8, 8), response_grad=next_token_rows, input_ids=ids, real_rows=real)
    report = splitaudit.audit(capture=tmp_path / "c", probes="all")
    joint = report.channels["joint"].readings
    assert len(joint) == 4 * 3 * 2 * 2  # probes, views, targets and splits
    assert {len(reading.arms) for reading in joint} == {1, 9}
    assert not any(reading.gates for reading in joint if reading.oracle)
    linear = {r.target: r for r in report.channels["gradient"].readings if r.attack == "linear-probe" and r.oracle}
    assert linear["next"].recovered["tokens"].rate == 1
    assert linear["own"].recovered["tokens"].rate < 0.4


def test_norms_of_real_and_decoy_rows_have_equal_moments():
    stack, mask = DefensePipeline(["latent", "decoys:count=40,sigma=2"]), torch.arange(24) < torch.tensor([[24], [9]])
    sent = []
    for step in range(40):
        rows, context = (
            (torch.randn(2, 24, 64) + 5).requires_grad_(),
            DefenseContext.from_mask(mask, SecureGenerator(bytes([step]))),
        )
        wire = stack.apply("activation", rows, context).detach().requires_grad_()
        (stack.undo(wire) * torch.rand(2, 24, 1) ** 4)[mask].sum().backward()
        sent.append(
            torch.stack([wire.norm(dim=-1), 100 * wire.grad.norm(dim=-1), context.source_indices >= 0]).flatten(1)
        )
    sizes, gradients, real = torch.cat(sent, 1).detach().numpy()
    assert real.sum() == 40 * 33
    for values in (sizes, gradients):
        assert values[real == 1].mean() == pytest.approx(values[real == 0].mean(), rel=0.01)
        assert values[real == 1].std() == pytest.approx(values[real == 0].std(), rel=0.1)


def test_latent_losses_match_in_process_over_tls_and_after_resume(latent_options, keys, tmp_path):
    defenses = ["latent:width=16,warmup=2", "decoys", "scale", "rotate"]
    options = latent_options | {"steps": 6, "batch": 2, "documents": 4, "defense": defenses, "learning_rate": 1e-3}
    splitaudit.train(**options | {"steps": 3}, out=tmp_path / "local")
    secret = (tmp_path / "local/private/secret").read_bytes()
    local = splitaudit.train(**options, out=tmp_path / "local")
    with pytest.MonkeyPatch.context() as patch, start_server(latent_options["model"], keys) as remote:
        patch.setattr("splitaudit.runtime.jobs._load_or_create_secret", lambda path: SecureGenerator(secret))
        over_tls = splitaudit.train(**options, **remote, out=tmp_path / "remote")
    np.testing.assert_allclose(over_tls.losses, local.losses, atol=1e-4)
    assert local.resumed_at == 3
    assert (tmp_path / "remote/model/latent.safetensors").exists()


def test_each_block_passes_the_frozen_model_once(latent_options, monkeypatch):
    sequences, forward = [], hidden_state_cache.ClientPrefix.forward

    def count_sequences(self, **inputs):
        sequences.extend(ids for ids in map(tuple, inputs["input_ids"].tolist()) if len(ids) == 32)
        return forward(self, **inputs)

    monkeypatch.setattr(hidden_state_cache.ClientPrefix, "forward", count_sequences)
    audit_message_channels(**latent_options | {"steps": 5, "documents": 3}, defense="latent")
    assert len(sequences) == len(set(sequences)) == 8


def test_a_prompt_mask_shows_in_zero_rows(run_options, tmp_path):
    pairs = [{"prompt": "Q" * (3 + n % 9), "completion": text} for n, text in enumerate(generate_random_sentences(40))]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    masked = audit_message_channels(**run_options | {"data": tmp_path / "pairs.jsonl", "cut": 2})
    assert get_separations(masked)["zero-support"].agreement == 1
    assert "zero-support" in get_finding_codes(masked)
    # The last row's gradient is zero in any run, and that is no leak.
    assert not get_separations(audit_message_channels(**run_options | {"cut": 2}))


def test_seeds_are_pooled_and_each_keeps_its_report(run_options, tmp_path):
    report = audit_message_channels(**run_options, seeds=2, out=tmp_path)
    pooled = next(p for p in report.pooled if (p.channel, p.traffic) == ("forward", "held-out"))
    item = [json.loads((tmp_path / f"seed-{seed}/report.json").read_text()) for seed in (0, 1)]
    assert pooled.effects == pytest.approx([r["channels"]["forward"]["readings"][0]["effect"]["value"] for r in item])
    assert min(pooled.effects) <= pooled.random_effects.value <= max(pooled.effects)
    assert report.seeds == {0: "fail", 1: "fail"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "decoys"}, "--defense latent before it"),
        ({"defense": ["latent", "leaky-decoys"]}, "decoys leak"),
        ({"defense": ["noise", "latent"]}, "Give it first"),
        ({"defense": "latent", "mode": "inference"}, "only trains"),
        ({"defense": "latent", "tune": "lora"}, "Leave out --tune"),
        ({"preset": "save-decoys"}, "Did you mean 'safe-decoys'"),
    ],
)
def test_invalid_latent_options_are_rejected(run_options, options, message):
    with pytest.raises(InputError, match=message):
        audit_message_channels(**run_options | options)


def test_the_latent_system_is_measured_on_all_nine_channels(latent_options):
    report = splitaudit.audit(**latent_options | {"steps": 12, "documents": 16}, preset="safe-decoys")
    assert [result.status for result in report.channels.values()] == ["measured"] * 9
    assert "attack-failed" not in get_finding_codes(report)


def test_the_latent_system_is_priced_against_the_frozen_model(latent_options):
    small = latent_options | {"steps": 0, "documents": 24, "dtype": "float32"}
    assert audit_message_channels(**small, defense="latent").price.undefended.held_out_loss == pytest.approx(
        audit_message_channels(**small).cost.held_out_loss
    )


def test_the_graph_probe_takes_the_plain_maximum_and_its_gradient():
    torch.manual_seed(0)
    hidden = torch.randn(3, 2, 6, 5, requires_grad=True)
    weight, neighbor = torch.rand(2, 6, 6).topk(4)
    neighbor = neighbor + 6 * torch.arange(2)[:, None, None]
    plain = (weight[..., None] * hidden.flatten(1, 2)[:, neighbor]).amax(3)
    fast, upstream = _max_pool_neighbors(hidden, weight, neighbor), torch.randn_like(plain)
    assert torch.equal(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(separations, hidden, upstream) for separations in (fast, plain)))
