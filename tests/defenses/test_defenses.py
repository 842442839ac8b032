import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit import InputError
from splitaudit.defenses.base import DefenseContext, DefenseProperties
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator

ROWS = torch.randn(3, 20, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 21)[:, None]
MASK = torch.arange(20) < torch.tensor([20, 20, 7])[:, None]


def apply_defenses(*specs, rows=ROWS, message="activation", key=b"test"):
    return DefensePipeline(specs).compute_server_view(
        message, rows, DefenseContext.from_mask(MASK, SecureGenerator(key))
    )


def test_clip_shortens_only_long_rows():
    torch.testing.assert_close(apply_defenses("clip:norm=50").norm(dim=-1)[MASK], ROWS.norm(dim=-1).clamp_max(50)[MASK])


def test_noise_is_relative_or_absolute():
    relative = (apply_defenses("noise:sigma=0.5") - ROWS) / ROWS.square().mean(-1, keepdim=True).sqrt()
    assert relative[MASK].std() == pytest.approx(0.5, rel=0.05)
    assert (apply_defenses("noise:std=0.35") - ROWS)[MASK].std() == pytest.approx(0.35, rel=0.05)


@pytest.mark.parametrize("bits", range(2, 9))
def test_quantize_rounds_to_the_nearest_level(bits):
    step = ROWS.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    rounded = apply_defenses(f"quantize:bits={bits}")
    torch.testing.assert_close((rounded / step)[MASK], (ROWS / step).round()[MASK], atol=1e-3, rtol=0)


def test_a_document_s_scale_ignores_its_padding():
    rounded = apply_defenses("quantize:bits=2,scale=document")[2]
    assert rounded.abs().unique().tolist() == [0, ROWS[2, :7].abs().max()]


def test_quantize_passes_gradients_straight_through():
    rows = ROWS.clone().requires_grad_()
    apply_defenses("quantize:bits=2", rows=rows).sum().backward()
    assert torch.equal(rows.grad[MASK], torch.ones(47, 64))


def test_mixup_draws_earlier_rows_without_replacement():
    mixed = apply_defenses("mixup:weight=0.75")
    assert (mixed[0] - ROWS[0]).norm(dim=-1).min() > 1
    distances = ((mixed[1] - 0.75 * ROWS[1])[:, None] / 0.25 - ROWS[0]).norm(dim=-1)
    assert distances.amin(1).max() < 1e-2
    assert len(distances.argmin(1).unique()) == 20


@pytest.mark.parametrize("specs", [["rotate"], ["permute"], ["pad:rows=32"], ["pad:rows=32", "permute", "rotate"]])
def test_reversible_defenses_change_nothing_for_a_server_that_commutes_with_them(specs):
    def run_server(rows):
        return rows * rows.norm(dim=-1, keepdim=True).sigmoid()

    rows, stack, context = (
        ROWS.clone().requires_grad_(),
        DefensePipeline(specs),
        DefenseContext.from_mask(MASK, SecureGenerator()),
    )
    wire = stack.apply("activation", rows, context)
    assert wire.shape != ROWS.shape or not torch.allclose(wire[MASK], ROWS[MASK])
    assert [origin[origin >= 0].sort().values.tolist() for origin in context.source_indices][2] == list(range(7))
    actual, plain = stack.undo(run_server(wire))[MASK], run_server(rows)[MASK]
    torch.testing.assert_close(actual, plain, atol=1e-3, rtol=1e-3)
    gradients = [torch.autograd.grad(result.sum(), rows)[0] for result in (actual, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_defenses_stack_in_order_on_the_chosen_messages():
    assert apply_defenses("noise:std=9", "clip").norm(dim=-1).max() < 1.001
    assert apply_defenses("clip", "noise:std=9").norm(dim=-1).max() > 9
    assert torch.equal(apply_defenses("clip:on=response_grad")[MASK], ROWS[MASK])
    assert apply_defenses("clip:on=activation+response_grad", message="response_grad").norm(dim=-1).max() < 1.001


def test_padding_is_sent_as_zeros():
    assert not apply_defenses("noise")[~MASK].any()


def test_secrets_repeat_only_with_their_key():
    assert torch.equal(apply_defenses("noise"), apply_defenses("noise"))
    assert not torch.equal(apply_defenses("noise", key=None), apply_defenses("noise", key=None))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nois", "Did you mean 'noise'"),
        ("noise:sigm=1", "Did you mean 'sigma'"),
        ("noise:1", "Write each setting once"),
        ("noise:sigma=1,std=1", "not both"),
        ("noise:sigma=NaN", "sigma"),
        ("noise:on=gradient", "no message 'gradient'"),
        ("quantize:bits=9", "less than or equal to 8"),
        ("pad:on=response", "Leave out on="),
        ("missing.py:Mine", "no file"),
        ("rotate", "cannot really run"),
        ("permute", "cannot really run"),
    ],
)
def test_invalid_defense_spec_is_rejected_with_the_reason(run_options, tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        splitaudit.train(**run_options, defense=spec, out=tmp_path)


class ReverseRows:
    properties = DefenseProperties(incompatibility_reason="attention needs the rows in order")

    def apply(self, rows, context):
        return rows.flip(1)


def test_declared_properties_apply_to_a_user_defense(run_options, tmp_path):
    with pytest.raises(InputError, match="cannot precede a model's blocks: attention needs the rows in order"):
        splitaudit.train(**run_options, defense=ReverseRows(), out=tmp_path)


def test_mixup_correction_is_rejected_with_a_remote_server(run_options, keys, tmp_path):
    with pytest.raises(InputError, match="unmixed rows"):
        splitaudit.train(
            **run_options, defense="mixup:correct=true", server="localhost:1", keys=keys / "client", out=tmp_path
        )


@given(st.sampled_from(["noise:", "quantize:", "mixup:", ""]), st.text('sigmabtpol=,:+.19-e[{" ', max_size=16))
def test_any_spec_builds_or_is_refused(name, rest):
    try:
        assert len(DefensePipeline([name + rest]).stages) == 1
    except InputError as error:
        assert str(error)


def test_the_defense_in_the_docs_works_by_file_and_as_an_object(three_channel_options, tmp_path):
    page = (Path(__file__).parents[2] / "docs/custom-defenses.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    (tmp_path / "mine.py").write_text(source)
    stacked = [f"{tmp_path / 'mine.py'}:{name}" for name in ("MaskDigits", "Bottleneck")]
    assert splitaudit.audit(**three_channel_options, only="forward", defense=stacked).price.added_loss != 0
    exec(source, names := {})
    specs = [f"{tmp_path / 'mine.py'}:KeepLargest:share=0.25", names["KeepLargest"](share=0.25)]
    assert (apply_defenses(specs[0])[MASK] != 0).sum(-1).unique().tolist() == [16]
    by_file, by_object = (splitaudit.audit(**three_channel_options, defense=spec).price.added_loss for spec in specs)
    assert by_file == by_object != 0
