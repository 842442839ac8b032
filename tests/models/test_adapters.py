"""Every weight of an adapter is applied, or the adapter is refused."""

import json

import families
import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

from splitaudit import InputError
from splitaudit.models import adapters
from splitaudit.models.loading import get_position_limit, load_meta_model, load_model
from splitaudit.models.parity import check_parity
from splitaudit.models.tokenizer_loading import load_tokenizer

CPU = torch.device("cpu")
INPUT_IDS = tiny.draw_token_ids(2, 8)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(directory, base_model, config):
    """Save `base_model` and a random adapter of it. Return the adapter's path and the adapted model's logits."""
    base_model.save_pretrained(directory / "base")
    tiny.build_tokenizer().save_pretrained(directory / "base")
    base_model.name_or_path = str(directory / "base")
    peft_model = get_peft_model(base_model, config).eval()
    with torch.no_grad():
        for weights in peft_model.parameters():
            weights += 0.05 * torch.randn_like(weights) * weights.requires_grad
    peft_model.save_pretrained(directory / "adapter")
    return directory / "adapter", peft_model(input_ids=INPUT_IDS).logits


def assert_logits_match(adapter_path, expected_logits):
    model = load_model(str(adapter_path), CPU, torch.float32)
    torch.testing.assert_close(model(INPUT_IDS).logits, expected_logits, atol=1e-4, rtol=1e-4)
    return model


def rewrite_weights(adapter_path, rewrite):
    path = adapter_path / adapters.WEIGHTS_FILE
    save_file(rewrite({name: weights.clone() for name, weights in load_file(path).items()}), path)


def update_config(adapter_path, **values):
    path = adapter_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("family", tiny.MULTIMODAL_FAMILIES)
@pytest.mark.parametrize("targets", [["q_proj", "v_proj", "qkv"], r".*language_model.*\.q_proj"], ids=["list", "regex"])
def test_adapter_of_multimodal_base_is_applied(tmp_path, family, targets):
    base_model = tiny.build_multimodal_model(family)
    adapter_path, expected_logits = save_adapter(tmp_path, base_model, LoraConfig(target_modules=targets))
    model = assert_logits_match(adapter_path, expected_logits)
    meta_model = load_meta_model(str(adapter_path))
    assert type(model) is type(meta_model)
    assert get_position_limit(meta_model) == 128
    check_parity(model, range(1, 3))


def test_adapter_with_legacy_multimodal_weight_names_is_applied(tmp_path):
    config = LoraConfig(target_modules=["q_proj"])
    adapter_path, expected_logits = save_adapter(tmp_path, tiny.build_multimodal_model("gemma3"), config)

    def rename(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("model.vision_tower.", "vision_tower.vision_model.")

    rewrite_weights(adapter_path, lambda weights: {rename(name): value for name, value in weights.items()})
    assert_logits_match(adapter_path, expected_logits)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["lm_head"]),
        LoraConfig(target_modules=["embed_tokens"]),
        LoraConfig(target_modules=["embed_tokens", "lm_head"]),
        LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
        LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 2]),
        LoraConfig(target_modules=["q_proj"], use_dora=True),
        IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["head", "embeddings", "both", "saved head", "trainable tokens", "dora", "ia3"],
)
def test_adapter_of_tied_base_is_applied_and_no_file_changes(tmp_path, config):
    adapter_path, expected_logits = save_adapter(tmp_path, tiny.build_model("qwen3"), config)
    contents = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert_logits_match(adapter_path, expected_logits)
    load_tokenizer(str(adapter_path))
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == contents


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda weights: {name.replace(".3.", ".9."): value for name, value in weights.items()}, "matches no layer"),
        (lambda weights: {name: value for name, value in weights.items() if ".3." not in name}, "lacks the weight"),
    ],
)
def test_adapter_with_mismatched_weights_is_refused(tmp_path, rewrite, message):
    adapter_path, _ = save_adapter(tmp_path, tiny.build_model("llama"), LoraConfig())
    rewrite_weights(adapter_path, rewrite)
    with pytest.raises(InputError, match=message):
        load_model(str(adapter_path), CPU, torch.float32)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt adapter"),
        (LoraConfig(layer_replication=[(0, 3), (1, 4)]), "changes the model's output"),
    ],
)
def test_unmergeable_adapter_is_refused(tmp_path, config, message):
    adapter_path, _ = save_adapter(tmp_path, tiny.build_model("llama"), config)
    with pytest.raises(InputError, match=message):
        load_model(str(adapter_path), CPU, torch.float32)


def test_adapter_with_missing_or_ambiguous_base_is_refused(tmp_path):
    adapter_path, _ = save_adapter(tmp_path, tiny.build_model("llama"), LoraConfig())
    tiny.save_model(adapter_path, "llama", seed=1)
    with pytest.raises(InputError, match="both a full model and an adapter"):
        load_model(str(adapter_path), CPU, torch.float32)
    update_config(adapter_path, base_model_name_or_path=None)
    with pytest.raises(InputError, match="names no separate base model"):
        load_model(str(adapter_path), CPU, torch.float32)


def test_adapter_is_merged_into_the_revision_that_it_names(tmp_path, monkeypatch):
    adapter_path, expected_logits = save_adapter(tmp_path, tiny.build_model("llama"), LoraConfig())
    snapshots = {("base", "v1"): str(tmp_path / "base")}
    monkeypatch.setattr(adapters, "snapshot_download", lambda name, revision, **_: snapshots[name, revision])
    update_config(adapter_path, base_model_name_or_path="base", revision="v1")
    assert_logits_match(adapter_path, expected_logits)


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [257, 258]}],
    ids=["resized", "saved modules", "trainable tokens"],
)
def test_adapter_with_added_tokens_resizes_its_base(tmp_path, family, options):
    model, input_ids = tiny.build_model(family), torch.tensor([[3, 257, 258]])
    model.resize_token_embeddings(259)
    model.name_or_path = tiny.save_model(tmp_path / "base", family)
    peft_model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)).eval()
    peft_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    merged_model = load_model(str(tmp_path / "adapter"), CPU, torch.float32)
    torch.testing.assert_close(merged_model(input_ids).logits, peft_model(input_ids).logits, atol=1e-4, rtol=1e-4)


def test_adapter_without_the_head_rows_of_its_added_tokens_is_refused(tmp_path):
    adapter_path, _ = save_adapter(tmp_path, tiny.build_model("llama"), LoraConfig())
    embeddings = {"base_model.model.model.embed_tokens.weight": torch.ones(259, tiny.WIDTH)}
    rewrite_weights(adapter_path, lambda weights: weights | embeddings)
    with pytest.raises(InputError, match="adds tokens"):
        load_model(str(adapter_path), CPU, torch.float32)


@pytest.mark.parametrize("adds_tokens", [False, True])
def test_adapter_is_audited_with_its_own_tokenizer_or_else_its_bases(tmp_path, adds_tokens):
    model, tokenizer = tiny.build_model("llama"), tiny.build_tokenizer()
    model.name_or_path = tiny.save_model(tmp_path / "base", "llama")
    if adds_tokens:
        tokenizer.add_tokens(["an", "er"])
        tokenizer.save_pretrained(tmp_path / "adapter")
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    get_peft_model(model, LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    assert len(load_tokenizer(str(tmp_path / "adapter"))) == len(tokenizer)
    assert families.measure_recovery_rate(tmp_path / "adapter", families.write_documents(tmp_path)) >= 0.99
