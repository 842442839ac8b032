"""Quantized checkpoints are audited through the dequantization of transformers."""

import json

import families
import pytest
import tiny
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import splitaudit
from splitaudit import InputError
from splitaudit.models import kernels
from splitaudit.models.loading import load_model

CPU = torch.device("cpu")


def write_quantization_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": values}))


def save_fp8(directory, variant):
    weights = tiny.build_model("llama").state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = torch.full([size // 32 for size in weights[name].shape], 1 / 64)
        weights |= {name: (64 * weights[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(weights, tiny.save_model(directory, "llama") + "/model.safetensors")
    write_quantization_config(directory, quant_method="fp8", weight_block_size=[32, 32])


def save_bitsandbytes(directory, variant):
    pytest.importorskip("bitsandbytes")
    source = tiny.save_model(directory.with_name("source"), "llama")
    config = BitsAndBytesConfig(**{variant: True})
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    families.save_family_model(model, directory)


def save_compressed_tensors(directory, variant):
    compressed_tensors = pytest.importorskip("compressed_tensors")
    quantization = compressed_tensors.quantization
    model, scheme = tiny.build_model("llama"), quantization.preset_name_to_scheme(variant, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 32
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.fill_(1 / 64)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    families.save_family_model(model, directory)
    compressor.update_config(directory)


@pytest.mark.parametrize(
    ("save_checkpoint", "variant"),
    [
        (save_fp8, "blocks"),
        (save_bitsandbytes, "load_in_4bit"),
        (save_bitsandbytes, "load_in_8bit"),
        (save_compressed_tensors, "W4A16"),
        (save_compressed_tensors, "FP8_DYNAMIC"),
    ],
)
def test_quantized_checkpoint_is_dequantized_audited_and_trained(tmp_path, save_checkpoint, variant):
    directory, data_path = tmp_path / "model", families.write_documents(tmp_path)
    save_checkpoint(directory, variant)
    weights = load_model(str(directory), CPU, torch.float32).state_dict()
    original_weights = tiny.build_model("llama").state_dict()
    assert weights.keys() == original_weights.keys()
    errors = [(weights[name] - value).norm() / value.norm() for name, value in original_weights.items()]
    assert 0 < max(errors) < 0.2
    assert families.measure_recovery_rate(directory, data_path) >= 0.99
    splitaudit.train(model=directory, cut=2, data=data_path, steps=2, documents=2, out=tmp_path / "training")


@pytest.mark.parametrize("method", ["bitsandbytes", "compressed-tensors"])
def test_missing_quantization_package_is_reported_with_its_install_command(tmp_path, monkeypatch, method):
    tiny.save_model(tmp_path, "llama")
    write_quantization_config(tmp_path, quant_method=method)
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=f"pip install {method}"):
        load_model(str(tmp_path), CPU, torch.float32)
