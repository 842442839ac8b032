"""Gradient attacks under per-sequence loss weights, and on heads that scale or cap their logits."""

import pytest
import tiny
import torch
from torch.nn.functional import cross_entropy

from splitaudit.attacks.backprop import Backprop
from splitaudit.attacks.base import Knowledge, Traffic, find_attack
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard.prior import get_first_token_prior
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.parts import find_blocks

INPUT_IDS = tiny.draw_token_ids(24, 16, seed=5)
LAYOUT = RaggedLayout.from_tokens(INPUT_IDS)
ALTERNATING_SIGNS = torch.tensor([1.0, -1.0]).repeat(12)


@pytest.fixture(scope="module")
def knowledge(model):
    return load_attacker(model, tiny.build_tokenizer(), "2:3", "cpu")


def compute_messages(model, loss_weights, label_count=15):
    """Return the messages of the cut 2:3 when only the last `label_count` tokens of each sequence are labels."""
    block_inputs = []
    blocks = find_blocks(model)

    def record_input(block, args):
        block_inputs.append(args[0])

    with blocks[2].register_forward_pre_hook(record_input), blocks[3].register_forward_pre_hook(record_input):
        logits = model(INPUT_IDS).logits
    losses = cross_entropy(logits[:, :-1].mT, INPUT_IDS[:, 1:], reduction="none")[:, -label_count:]
    gradients = torch.autograd.grad(losses.sum(1) @ loss_weights, block_inputs)
    names = ("activation", "response", "activation_grad", "response_grad")
    return {name: rows.detach().flatten(0, 1) for name, rows in zip(names, [*block_inputs, *gradients], strict=True)}


@torch.no_grad()
def measure_recovery(attack, messages, names, knowledge, label_count=15):
    guess = find_attack(attack)(Traffic(LAYOUT, {name: messages[name] for name in names}), knowledge)
    return float((guess.tokens.view_as(INPUT_IDS) == INPUT_IDS)[:, -label_count:].float().mean())


@pytest.mark.parametrize("message", ["activation_grad", "response_grad"])
@pytest.mark.parametrize("label_count", [15, 3, 1])
@pytest.mark.parametrize(
    "loss_weights",
    [ALTERNATING_SIGNS, -torch.ones(24), ALTERNATING_SIGNS * torch.logspace(-25, 5, 24)],
    ids=["both signs", "negative", "any magnitude"],
)
def test_standard_recovers_labels_under_any_sequence_weights(knowledge, message, label_count, loss_weights):
    messages = compute_messages(tiny.build_model(), loss_weights, label_count)
    assert measure_recovery("standard", messages, [message], knowledge, label_count) > 0.95


@pytest.mark.parametrize("label_count", [15, 2])
def test_joint_attack_recovers_labels_of_both_signs_under_activation_noise(knowledge, label_count):
    messages = compute_messages(tiny.build_model(), ALTERNATING_SIGNS, label_count)
    messages["activation"] += 3 * messages["activation"].std() * torch.randn_like(messages["activation"])
    adaptive_knowledge = knowledge.with_defenses(["noise:sigma=3"])
    names = ["activation", "activation_grad"]
    assert measure_recovery("standard", messages, names, adaptive_knowledge, label_count) > 0.95


@pytest.mark.parametrize("attack", ["ridge-beam", "bisr"])
def test_baselines_recover_as_much_under_both_signs_as_under_positive_weights(knowledge, attack):
    positive_rate, signed_rate = (
        measure_recovery(attack, compute_messages(tiny.build_model(), loss_weights), ["activation_grad"], knowledge)
        for loss_weights in (torch.ones(24), ALTERNATING_SIGNS)
    )
    assert positive_rate > 0.2
    assert signed_rate > 0.9 * positive_rate


@pytest.mark.parametrize("rows_per_batch", [7, 1000])
@pytest.mark.parametrize(
    ("family", "settings"), [("gemma2", {"final_logit_softcapping": 0.5}), ("granite", {"logits_scaling": 8.0})]
)
def test_backprop_equals_autograd_under_logit_softcap_and_scale(family, settings, rows_per_batch):
    model = tiny.build_model(family, **settings)
    expected = compute_messages(model, torch.ones(24))["activation_grad"]
    backprop = Backprop(Knowledge(LazyModel(model), tiny.build_tokenizer(), range(2, 3)), "activation_grad")
    backprop.head.max_rows_per_call = rows_per_batch
    token_ids = INPUT_IDS.flatten()
    runs = list(backprop(LAYOUT, token_ids, torch.arange(24) < 2))
    assert runs
    for run in runs:
        gradient = run.compute_gradient(run.expected_output_embeddings - run.embed_labels(token_ids[run.rows]))
        torch.testing.assert_close(gradient, expected[run.rows - 1], atol=1e-4, rtol=1e-4)


def test_opening_prior_follows_the_tokenizer_s_bos_id_of_zero(model):
    def compute_prior(**special_tokens):
        tokenizer = tiny.build_tokenizer()
        tokenizer.add_special_tokens(special_tokens)
        return get_first_token_prior(load_attacker(model, tokenizer, "2", "cpu"))

    first_token = tiny.build_tokenizer().convert_ids_to_tokens(0)
    prior = compute_prior(bos_token=first_token)
    assert not torch.equal(prior, compute_prior())
    assert torch.equal(prior, compute_prior(bos_token=first_token, eos_token=first_token))
