import pytest
import torch

import splitaudit
from splitaudit import InputError
from splitaudit.common.wire import MESSAGES
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.simulation.view_defenses import ViewDefenses

ROWS = torch.randn(3, 20, 64, generator=torch.Generator().manual_seed(0))
# The second sequence is padded on the right, and the third on the left.
MASK = torch.stack([torch.arange(20) < 20, torch.arange(20) < 7, torch.arange(20) >= 9])
SPECS = ["permute-features", "flip-signs", "mix-rows", "shard"]


def apply_defense(spec, rows=ROWS, run=b"run", step=0):
    context = DefenseContext.from_mask(MASK, SecureGenerator(run).derive(step))
    return DefensePipeline([spec]).compute_server_view("activation", rows, context)


@pytest.mark.parametrize("name", ["permute-features", "flip-signs"])
@pytest.mark.parametrize(("scope", "expected_key_count"), [("run", 1), ("sequence", 6), ("row", 76)])
def test_scope_sets_the_rows_that_share_a_key(name, scope, expected_key_count):
    columns = torch.arange(1.0, 65).expand_as(ROWS)
    keys = torch.cat([apply_defense(f"{name}:scope={scope}", columns, step=step)[MASK] for step in range(2)])
    assert len(keys.unique(dim=0)) == expected_key_count
    assert torch.equal(keys.abs().sort().values, columns[0, :1].expand_as(keys))
    assert not torch.equal(keys[0], apply_defense(f"{name}:scope={scope}", columns, run=b"other run")[0, 0])


@pytest.mark.parametrize("condition", [1, 10, 1000])
def test_mix_rows_has_the_given_condition_number_and_ignores_padding(condition):
    matrices = apply_defense(f"mix-rows:condition={condition}", torch.eye(20, 64).expand_as(ROWS))
    for matrix, mask in zip(matrices[..., :20], MASK, strict=True):
        assert torch.linalg.cond(matrix[mask][:, mask]) == pytest.approx(condition, rel=0.01)
        assert not matrix[:, ~mask].any()
        assert (matrix[mask][:, mask] != 0).all()


def test_mix_rows_adds_rows_of_the_given_size():
    mixed = apply_defense("mix-rows:condition=1,added=4,added_scale=10")[0]
    assert torch.linalg.matrix_rank(mixed) == torch.linalg.matrix_rank(torch.cat([mixed, ROWS[0]])) == 24
    assert mixed.square().mean(1).sum() == pytest.approx(20 + 4 * 10**2, rel=0.25)


def test_shard_shows_one_row_after_each_gap():
    visible_rows = [frame.any(1).nonzero()[:, 0].tolist() for frame in apply_defense("shard:gap=4")]
    assert visible_rows == [[0, 5, 10, 15], [0, 5], [9, 14, 19]]


def test_view_has_one_key_for_all_messages_and_keeps_the_truth_aligned():
    token_ids = torch.arange(1, 61).view(3, 20) * MASK
    rows = token_ids[..., None] * torch.arange(1.0, 65)
    step = dict.fromkeys(MESSAGES, rows) | {"attention_mask": MASK, "input_ids": token_ids, "real_rows": MASK}
    view = ViewDefenses(["permute", "flip-signs", "clip:norm=1,on=response_grad"], SecureGenerator(b"")).transform_step(
        step
    )
    assert (view["activation"] < 0).any()
    assert not torch.equal(view["input_ids"], token_ids)
    assert torch.equal(view["activation"][..., 0].abs(), view["input_ids"].float())
    assert torch.equal(view["real_rows"], view["attention_mask"])
    assert torch.equal(view["activation"], view["response"])
    assert torch.equal(view["activation"], view["activation_grad"])
    torch.testing.assert_close(view["response_grad"], torch.nn.functional.normalize(view["activation"], dim=-1))


@pytest.mark.parametrize("spec", SPECS)
def test_train_and_generate_refuse_a_key_that_cannot_really_run(run_options, tmp_path, spec):
    for defenses in ([spec], ["latent", spec]):
        with pytest.raises(InputError, match=r"cannot really run.*splitaudit audit"):
            splitaudit.train(**run_options, defense=defenses, out=tmp_path)
    with pytest.raises(InputError, match="cannot really run"):
        splitaudit.generate(model=run_options["model"], cut="1:3", prompt="Hello", defense=spec)


def test_audit_refuses_decoys_after_a_view_only_key(run_options):
    with pytest.raises(InputError, match="Give it before shard"):
        splitaudit.audit(**run_options, defense=["latent", "shard", "decoys"])


@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize("specs", [["flip-signs", "permute"], ["mix-rows:added=3"]], ids=str)
def test_audit_reads_a_keyed_wire_at_no_added_loss(run_options, mode, specs):
    options = {name: run_options[name] for name in ("model", "cut", "data", "documents")}
    if mode == "training":
        options |= {"steps": 2, "learning_rate": 1e-6, "dropout": False}
    report = splitaudit.audit(**options, mode=mode, length=12, defense=specs)
    readings = [reading for reading in report.channels["forward"].readings if reading.reordered]
    assert report.verdict == "fail"
    assert "attack-failed" not in {finding.code for finding in report.findings}
    assert min(reading.recovered["tokens"].rate for reading in readings) > 0.9
    assert readings[0].invariant in report.summary
    assert report.price.added_loss == 0


def test_noise_after_a_key_is_unpriced_and_rules_out_a_pass(run_options):
    options = run_options | {"steps": 0, "only": "forward"}
    for specs, is_priced in ((["permute", "noise:std=100"], False), (["noise:std=100", "permute"], True)):
        report = splitaudit.audit(**options, defense=specs)
        assert ("defense-not-priced" not in {finding.code for finding in report.findings}) == is_priced
        assert (report.price.added_loss != 0) == is_priced
