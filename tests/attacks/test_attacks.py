import json
import shutil
from functools import cache
from itertools import count
from unittest.mock import Mock

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

import splitaudit
from splitaudit.attacks import base
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard import precompute, shortlist
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.attacks.standard.unmixing import unmix_rows
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.tokenizer_loading import load_tokenizer

CUT = 2
TOKEN_IDS = tiny.draw_token_ids(24, 16, seed=5)


@pytest.fixture
def messages():
    """The activation and its gradient for TOKEN_IDS, from the weights of the `model` fixture."""
    return tiny.compute_traffic(tiny.build_model(), TOKEN_IDS, CUT)


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory, model):
    """Save each family once, so that its tests share the attacker's disk cache."""
    return cache(lambda family: model if family == "gpt2" else tiny.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def recover_text(tmp_path, model):
    """A function that records one step in a new capture, and runs `splitaudit.recover` on it."""
    capture_indices = count()

    def record_and_recover(step, model=model, defenses=(), **options):
        path = tmp_path / f"{next(capture_indices)}.capture"
        with splitaudit.record(path, model=model, cut=CUT, defenses=defenses) as capture:
            capture.add(**step)
        return splitaudit.recover(path, **options)

    return record_and_recover


def compute_accuracy(recovered, expected_ids=TOKEN_IDS):
    return (torch.tensor([sequence.token_ids for sequence in recovered]) == expected_ids).float().mean()


def apply_defense(activation, spec):
    context = DefenseContext.from_mask(torch.ones(activation.shape[:2]), SecureGenerator(b"test"))
    return DefensePipeline([spec]).compute_server_view("activation", activation, context)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_standard_recovers_all_tokens_for_each_family(recover_text, get_model_directory, family):
    step = tiny.compute_traffic(tiny.build_model(family), TOKEN_IDS, CUT)
    assert compute_accuracy(recover_text(step, get_model_directory(family), channel="forward")) == 1


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "opt", "bloom", "gemma3_text"])
def test_standard_recovers_most_tokens_from_gradient_alone(recover_text, get_model_directory, family):
    step = {"activation_grad": tiny.compute_traffic(tiny.build_model(family), TOKEN_IDS, CUT)["activation_grad"]}
    assert compute_accuracy(recover_text(step, get_model_directory(family))) > 0.9


@pytest.mark.parametrize("attack", ["standard", "ridge-beam"])
@pytest.mark.parametrize(("channel", "min_accuracy"), [("forward", 0.95), ("joint", 0.95), ("gradient", 0.2)])
def test_attack_reaches_minimum_accuracy_on_each_channel(recover_text, messages, attack, channel, min_accuracy):
    assert compute_accuracy(recover_text(messages, attack=attack, channel=channel)) >= min_accuracy


@pytest.mark.parametrize("attack", ["standard", "ridge-beam"])
def test_forward_attack_with_warm_cache_does_not_load_full_model(recover_text, messages, attack, monkeypatch):
    step = {"activation": messages["activation"]}
    expected = recover_text(step, attack=attack)
    monkeypatch.setattr(LazyModel, "load_full_model", lambda self: pytest.fail("the full model was loaded"))
    assert recover_text(step, attack=attack) == expected


def test_surrogate_fine_tuning_raises_accuracy_under_weight_drift(recover_text, monkeypatch):
    victim = tiny.build_model()
    token_ids = tiny.draw_token_ids(96, 16, seed=6)
    with torch.no_grad():
        for parameter in victim.transformer.h.parameters():
            noise = 0.018 * torch.randn_like(parameter)
            if parameter.ndim > 1:
                parameter += noise
    step = {"activation": tiny.compute_traffic(victim, token_ids, CUT)["activation"]}
    fine_tuned_accuracy = compute_accuracy(recover_text(step), token_ids)
    monkeypatch.setattr("splitaudit.attacks.standard.search.can_fine_tune", lambda scorer, settings: False)
    assert fine_tuned_accuracy > compute_accuracy(recover_text(step), token_ids)


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_recover_returns_only_real_tokens_of_padded_batch(recover_text, padding_side):
    lengths = torch.arange(24) % 17
    mask = torch.arange(16) < lengths[:, None]
    mask = (mask.flip(1) if padding_side == "left" else mask).long()
    step = tiny.compute_traffic(tiny.build_model(), TOKEN_IDS, CUT, mask, (mask.cumsum(1) - 1).clamp_min(0))
    recovered = recover_text(step | {"attention_mask": mask})
    expected_ids = [token_ids[row_mask.bool()].tolist() for token_ids, row_mask in zip(TOKEN_IDS, mask, strict=True)]
    assert [sequence.token_ids for sequence in recovered] == expected_ids


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_standard_recovers_all_tokens_at_extreme_scales(recover_text, messages, scale):
    assert compute_accuracy(recover_text({name: rows * scale for name, rows in messages.items()})) == 1


@pytest.mark.parametrize("scale", [1, 0], ids=["noise", "zeros"])
def test_standard_is_not_confident_on_activations_without_text(recover_text, scale):
    activation = scale * torch.randn(24, 16, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    confidence = torch.tensor([sequence.confidence for sequence in recover_text({"activation": activation})])
    assert (confidence < 0.99).float().mean() > 0.98


def test_recover_preserves_sequence_order_across_chunks(recover_text, messages, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_ROWS", 80)
    assert compute_accuracy(recover_text(messages)) == 1


def test_recover_writes_same_private_file_without_ground_truth(tmp_path, model, messages):
    capture_directory = tmp_path / "capture"
    with_truth_path = tmp_path / "with_truth.jsonl"
    without_truth_path = tmp_path / "without_truth.jsonl"
    with splitaudit.record(capture_directory, model=model, cut=CUT) as capture:
        capture.add(**messages, input_ids=TOKEN_IDS)
    splitaudit.recover(capture_directory, out=with_truth_path)
    shutil.rmtree(capture_directory / "truth")
    splitaudit.recover(capture_directory, out=without_truth_path)
    assert with_truth_path.read_bytes() == without_truth_path.read_bytes()
    first_sequence = json.loads(with_truth_path.read_bytes().splitlines()[0])
    assert first_sequence["token_ids"] == TOKEN_IDS[0].tolist()
    assert len(first_sequence["confidence"]) == 16
    assert with_truth_path.stat().st_mode & 0o077 == 0


def test_corrupt_cache_entries_are_recomputed(tmp_path, recover_text, messages, monkeypatch):
    monkeypatch.setenv("SPLITAUDIT_CACHE", str(tmp_path / "cache"))
    step = {"activation": messages["activation"]}
    expected = recover_text(step)
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.unlink()
        entry.write_bytes(b"truncated")
    assert recover_text(step) == expected


def test_fits_are_cached_for_each_builtin_defense_and_never_for_a_users(tmp_path, model, messages, monkeypatch):
    monkeypatch.setenv("SPLITAUDIT_CACHE", str(tmp_path / "cache"))
    fit_index = Mock(wraps=precompute.fit_token_index)
    monkeypatch.setattr(precompute, "fit_token_index", fit_index)
    (tmp_path / "own.py").write_text("class Double:\n    def apply(self, rows, context):\n        return 2 * rows\n")

    def get_keys(spec):
        knowledge = load_attacker(str(model), load_tokenizer(str(model)), str(CUT), "cpu")
        return precompute.get_context_index(knowledge.with_defenses([spec])).keys

    keys = get_keys("noise:sigma=1")
    assert torch.equal(get_keys("noise:sigma=1"), keys) and fit_index.call_count == 1
    assert not torch.equal(get_keys("noise:sigma=2"), keys)
    for _ in range(2):
        get_keys(f"{tmp_path / 'own.py'}:Double")
    assert fit_index.call_count == 4


@pytest.mark.parametrize("trial_cosine", [0.0, 0.8])
def test_shortlist_starts_with_the_nearest_key_for_clear_and_unclear_rows(trial_cosine, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    keys, noise = (normalize(torch.randn(count, 512, generator=generator)) for count in (4000, 600))
    cosines = torch.cat([torch.full((100,), trial_cosine), torch.linspace(0, 0.9, 500)])[:, None]
    projections = normalize(cosines * keys[:600] + (1 - cosines**2).sqrt() * noise)
    find_nearest = Mock(wraps=find_nearest_tokens)
    monkeypatch.setattr(shortlist, "find_nearest_tokens", find_nearest)
    assert torch.equal(shortlist.find_shortlist(projections, keys, 16)[:, 0], (projections @ keys.T).argmax(1))
    feature_count = sum(call.args[0].numel() for call in find_nearest.call_args_list)
    assert feature_count < 0.8 * projections.numel() if trial_cosine else feature_count == projections.numel()


@given(st.integers(1, 3000), st.integers(1, 20))
def test_find_nearest_tokens_equals_exact_topk(vocabulary_size, candidate_count):
    generator = torch.Generator().manual_seed(vocabulary_size)
    queries = torch.randn(5, 8, generator=generator)
    keys = torch.randn(vocabulary_size, 8, generator=generator)
    expected = (queries @ keys.T).topk(min(candidate_count, vocabulary_size)).indices
    assert torch.equal(find_nearest_tokens(queries, keys, candidate_count), expected)


@pytest.mark.parametrize("attack", ["sipit:budget=48", "bisr:activation_steps=150"])
def test_optimization_baselines_recover_tokens_with_default_attention(recover_text, attack, monkeypatch):
    monkeypatch.setattr("splitaudit.attacks.bisr.INVERTER_EPOCHS", 5)
    token_ids = TOKEN_IDS[:6, :8]
    step = tiny.compute_traffic(tiny.build_model(), token_ids, CUT)
    assert compute_accuracy(recover_text(step, attack=attack), token_ids) > 0.8


@pytest.mark.parametrize("control", ["noise=0.1", "bits=8"])
def test_ridge_beam_recovers_tokens_from_perturbed_gradient(recover_text, messages, control):
    assert compute_accuracy(recover_text(messages, attack=f"ridge-beam:{control}", channel="gradient")) > 0.2


@pytest.mark.parametrize("control", ["gradient=other", "gradient=random"])
def test_ridge_beam_is_at_chance_with_unrelated_gradient(recover_text, messages, control):
    assert compute_accuracy(recover_text(messages, attack=f"ridge-beam:{control}", channel="gradient")) < 0.03


def test_joint_attack_beats_forward_attack_under_activation_noise(recover_text, messages):
    defense = "noise:sigma=3"
    step = messages | {"activation": apply_defense(messages["activation"], defense)}
    accuracy = {
        channel: compute_accuracy(recover_text(step, defenses=[defense], channel=channel))
        for channel in ("forward", "gradient", "joint")
    }
    assert accuracy["joint"] > accuracy["forward"] + 0.2
    assert accuracy["joint"] >= accuracy["gradient"]


def test_unmix_rows_restores_rows_from_noisy_prediction():
    rows, noise = torch.randn(2, 24, 16, 256, generator=torch.Generator().manual_seed(0))
    mixed = apply_defense(rows, "mixup:weight=0.6").flatten(0, 1)
    predicted = (rows + 0.25 * noise).flatten(0, 1)
    layout = RaggedLayout.from_tokens(TOKEN_IDS)
    unmixed = unmix_rows(layout, mixed, predicted, torch.eye(256), 256, DEFAULT_SETTINGS.adaptation)
    mixed_cosines = torch.cosine_similarity(mixed, rows.flatten(0, 1))[16:]
    unmixed_cosines = torch.cosine_similarity(unmixed, rows.flatten(0, 1))[16:]
    assert mixed_cosines.mean() < 0.85
    assert unmixed_cosines.quantile(0.02) > 0.97


def test_recover_drops_decoy_rows_with_zero_gradient(recover_text, messages):
    step = {name: rows.repeat_interleave(2, 1) for name, rows in messages.items()}
    step["activation"][:, 1::2] = torch.randn(24, 16, tiny.WIDTH)
    step["activation_grad"][:, 1::2] = 0
    # The last real row also has a zero gradient, so it is dropped with the decoys.
    assert compute_accuracy(recover_text(step), TOKEN_IDS[:, :-1]) == 1
