"""Loading models, adapters and tokenizers from directories."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import families
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from splitaudit import InputError
from splitaudit.common.wire import Cut
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.loading import get_position_limit, list_model_files, load_meta_model, load_model
from splitaudit.models.tokenizer_loading import list_tokenizer_files, load_tokenizer

CPU = torch.device("cpu")


def collect_tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_weights_equal(model, expected_model):
    torch.testing.assert_close(collect_tensors(model), collect_tensors(expected_model), rtol=0, atol=0)


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_adapter_is_merged_and_listed_with_its_base(tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama")
    adapted = get_peft_model(load_model(base, CPU, torch.float32), LoraConfig(init_lora_weights=False)).eval()
    model_directory = str(tmp_path / "adapter")
    adapted.save_pretrained(model_directory)
    input_ids = tiny.draw_token_ids(2, 8)
    merged = load_model(model_directory, CPU, torch.float32)
    assert torch.allclose(merged(input_ids).logits, adapted(input_ids).logits, atol=1e-5)
    assert not torch.allclose(merged(input_ids).logits, tiny.build_model("llama")(input_ids).logits, atol=1e-3)
    assert {path.parent.name for path in list_model_files(model_directory)} == {"base", "adapter"}
    assert_weights_equal(LazyModel.load(model_directory, CPU, torch.float32, Cut.parse("1")).load_full_model(), merged)
    assert load_meta_model(model_directory).config.model_type == "llama"


def test_load_model_ignores_configured_kernel_and_refuses_pickled_weights(tmp_path):
    model_directory = tiny.save_model(tmp_path)
    update_config(tmp_path, attn_implementation="nonexistent/kernel")
    assert load_model(model_directory, CPU, torch.float32).config._attn_implementation == "sdpa"
    torch.save(tiny.build_model().state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors weights"):
        load_model(model_directory, CPU, torch.float32)


def test_loaded_models_disable_hub_kernels(model):
    assert not load_model(model, CPU, torch.float32).use_kernels
    assert not LazyModel.load(model, CPU, torch.float32, Cut.parse("1")).partial_model.use_kernels


def test_load_model_refuses_truncated_weights(tmp_path):
    model_directory = tiny.save_model(tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:9000])
    with pytest.raises(InputError, match="Cannot load"):
        load_model(model_directory, CPU, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lazy_model_equals_eagerly_loaded_model(tmp_path, family, dtype):
    model_directory = tiny.save_model(tmp_path, family)
    lazy_model = LazyModel.load(model_directory, CPU, dtype, Cut.parse("1"))
    expected_model = load_model(model_directory, CPU, dtype)
    loaded_count = sum(weights.numel() for weights in lazy_model.partial_model.parameters())
    assert loaded_count < expected_model.num_parameters() / 2
    assert_weights_equal(lazy_model.load_full_model(), expected_model)
    assert torch.equal(
        lazy_model.load_full_model()(tiny.draw_token_ids(2, 8)).logits, expected_model(tiny.draw_token_ids(2, 8)).logits
    )


def test_lazy_model_keeps_stored_head_untied_despite_tied_config(tmp_path):
    model_directory = tiny.save_model(tmp_path, "llama")
    update_config(tmp_path, tie_word_embeddings=True)
    assert_weights_equal(
        LazyModel.load(model_directory, CPU, torch.float32, Cut.parse("1")).load_full_model(), tiny.build_model("llama")
    )


def test_lazy_model_refuses_weights_that_changed_after_load(tmp_path):
    lazy_model = LazyModel.load(tiny.save_model(tmp_path), CPU, torch.float32, Cut.parse("1"))
    tiny.save_model(tmp_path, seed=1)
    with pytest.raises(InputError, match="changed during the run"):
        lazy_model.load_full_model()


def test_list_tokenizer_files_lists_every_file_that_a_tokenizer_saves(tmp_path):
    tiny.build_model().save_pretrained(tmp_path)
    assert list_tokenizer_files(str(tmp_path)) == []
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    saved_paths = sorted(map(Path, tokenizer.save_pretrained(tmp_path)))
    assert len(saved_paths) == 4
    assert list_tokenizer_files(str(tmp_path)) == saved_paths


def test_adapter_tokenizer_falls_back_to_that_of_its_base(tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama")
    adapter = str(tmp_path / "adapter")
    get_peft_model(load_model(base, CPU, torch.float32), LoraConfig()).save_pretrained(adapter)
    assert list_tokenizer_files(adapter) == list_tokenizer_files(base)
    assert len(load_tokenizer(adapter)) == tiny.VOCABULARY
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    saved_paths = sorted(map(Path, tokenizer.save_pretrained(adapter)))
    assert list_tokenizer_files(adapter) == saved_paths
    assert load_tokenizer(adapter).chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("family", "settings", "expected_limit"),
    [
        ("gpt2", {"n_positions": 96}, 96),
        ("opt", {"max_position_embeddings": 96}, 96),
        ("llama", {"max_position_embeddings": 96}, 96),
        ("mpt", {"max_seq_len": 96}, 96),
        ("whisper", {"max_target_positions": 96}, 96),
        ("bloom", {}, 2**20),
        ("xlnet", {}, 2**20),
    ],
)
def test_position_limit_needs_only_the_configuration(tmp_path, family, settings, expected_limit):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    assert get_position_limit(load_meta_model(str(tmp_path))) == expected_limit


def test_attention_softcap_is_applied(tmp_path):
    model = tiny.build_model("gemma2", attn_logit_softcapping=0.01, attn_implementation="eager")
    model.save_pretrained(tmp_path)
    input_ids = tiny.draw_token_ids(2, 8)
    lazy_model = LazyModel.load(str(tmp_path), CPU, torch.float32, Cut.parse("1"))
    for loaded_model in (load_model(str(tmp_path), CPU, torch.float32), lazy_model.load_full_model()):
        torch.testing.assert_close(loaded_model(input_ids).logits, model(input_ids).logits)


def test_no_kernel_is_requested_when_a_family_is_imported_or_constructed(tmp_path):
    """GPT-Neo requests one on import, so this needs a new process. RWKV does so wherever it finds CUDA."""
    pytest.importorskip("kernels")
    for family in ("gpt_neo", "rwkv"):
        AutoConfig.for_model(family).save_pretrained(tmp_path / family)
    script = """
import sys
from unittest.mock import Mock
import kernels
get_kernel = kernels.get_kernel = Mock(side_effect=FileNotFoundError)
from splitaudit.models.loading import load_meta_model
from transformers.models.rwkv import modeling_rwkv
modeling_rwkv.is_ninja_available = modeling_rwkv.is_torch_cuda_available = lambda: True
for name in sys.argv[1:]:
    load_meta_model(name)
assert not get_kernel.called, get_kernel.call_args_list
assert kernels.get_kernel is get_kernel
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "gpt_neo", tmp_path / "rwkv"], check=True)


def test_kernels_named_in_a_sub_configuration_are_ignored(tmp_path):
    tiny.build_multimodal_model("llama4").save_pretrained(tmp_path)
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    kernel_names = {"attn_implementation": "flash_attention_2", "experts_implementation": "sonicmoe"}
    update_config(tmp_path, text_config=text_config | kernel_names)
    config = load_meta_model(str(tmp_path)).config
    assert config._attn_implementation == "sdpa"
    assert config._experts_implementation != "sonicmoe"


@pytest.mark.parametrize("method", ["eetq", "fbgemm_fp8", "nvfp4", "unknown"])
def test_quantization_that_needs_remote_code_is_refused(tmp_path, method):
    tiny.save_model(tmp_path, "llama")
    update_config(tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(InputError, match="without remote code"):
        load_model(str(tmp_path), CPU, torch.float32)


def test_fp8_weights_are_dequantized_even_where_a_gpu_has_kernels(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "llama")
    name = "model.layers.0.self_attn.q_proj.weight"
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    weights[name] = (16 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights | {f"{name}_scale_inv": torch.full((1, 1), 1 / 16)}, tmp_path / "model.safetensors")
    update_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]})
    # On a CPU this check would select dequantization by itself.
    validate = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment"
    monkeypatch.setattr(validate, lambda *args, **kwargs: None)
    model = LazyModel.load(str(tmp_path), CPU, torch.float32, Cut.parse("1")).load_full_model()
    torch.testing.assert_close(model.get_parameter(name), weights[name].float() / 16)


def test_model_with_only_a_tekken_tokenizer_is_audited(tmp_path):
    tiny.build_model("mistral", vocab_size=260).save_pretrained(tmp_path)
    special_tokens = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {
            "pattern": r"\s?\S+|\s+",
            "default_vocab_size": 260,
            "default_num_special_tokens": 4,
            "version": "v7",
        },
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(bytes([rank])).decode()} for rank in range(256)],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special_tokens)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert load_tokenizer(str(tmp_path)).encode("A", add_special_tokens=False) == [4 + ord("A")]
    assert families.measure_recovery_rate(tmp_path, families.write_documents(tmp_path)) >= 0.99
