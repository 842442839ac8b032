"""Loading a Hugging Face causal model from the hub, a directory or a GGUF file."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.activations import NewGELUActivation
from transformers.utils import cached_file, find_adapter_config_file, logging

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.progress import show_spinner
from splitaudit.models.adapters import find_adapter, merge_adapter
from splitaudit.models.device_map import move_to_devices, plan_device_map
from splitaudit.models.gguf_files import convert_gguf_file, is_gguf_file
from splitaudit.models.kernels import block_kernel_downloads, get_quantization_config, select_builtin_operators

# By default, transformers downloads compiled kernels on a GPU and runs them on the text.
_NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "use_kernels": False}


def find_config_file(name: str) -> Path:
    if not (path := find_adapter_config_file(name) or cached_file(name, "config.json")):
        raise FileNotFoundError("it has no config.json")
    return Path(path)


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Load the causal language model `name`. An adapter is merged into its base.

    Raises:
        InputError: If the model cannot be loaded completely, or only with remote code or a pickle.
    """
    with guard_loading(name):
        model = _load_merged_model(name, dtype, is_multimodal=False)
    return move_to_devices(_prepare_model(model, name), device, plan_device_map(model, device, dtype))


def _load_merged_model(name: str, dtype: torch.dtype, is_multimodal: bool) -> PreTrainedModel:
    """Load `name` as a multimodal model if `is_multimodal`, and otherwise as a causal language model."""
    if not (adapter := find_adapter(resolve_name(name))):
        return _load_checkpoint(name, dtype, is_multimodal)
    meta_model = load_meta_model(name)
    # For some multimodal checkpoints the causal class is the text decoder alone, under other weight names.
    needs_conversion = not is_multimodal and adapter.targets_multimodal_model() and _is_text_only(meta_model)
    with guard_loading(adapter.base_name):
        base_model = _load_merged_model(adapter.base_name, dtype, is_multimodal or needs_conversion)
    model = merge_adapter(base_model, adapter)
    if not needs_conversion:
        return model
    # transformers renames the weights as it does for a multimodal checkpoint on disk.
    model, loading_info = type(meta_model).from_pretrained(
        None,
        config=model.config.get_text_config(),
        state_dict=model.state_dict(),
        generation_config=model.generation_config,
        dtype=dtype,
        output_loading_info=True,
        **_NO_REMOTE_CODE,
    )
    _check_no_missing_weights(name, loading_info)
    return model


def _is_text_only(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is model.config


def load_memory_mapped_model(name: str) -> PreTrainedModel | None:
    """Load `name` in the dtype of its files, which are then only memory-mapped.

    Returns:
        None for an adapter or a quantized checkpoint, whose weights are computed at load.
    """
    with guard_loading(name):
        if find_base_name(name) or get_quantization_config(_load_config(name)):
            return None
        return _prepare_model(_load_checkpoint(name, "auto"), name)


def create_empty_model(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Copy `model` with its buffers, and with empty parameters in the dtypes that loading it as `dtype` would give."""
    # transformers ties weights that are missing or equal, so each placeholder has a distinct value.
    placeholders = {
        name: torch.tensor(index, dtype=dtype).expand(parameter.shape)
        for index, (name, parameter) in enumerate(model.named_parameters())
    }
    buffers = {key: value for key, value in model.state_dict(keep_vars=True).items() if type(value) is torch.Tensor}
    with guard_loading(model.name_or_path):
        empty_model = type(model).from_pretrained(
            None, config=model.config, state_dict=placeholders | buffers, dtype=dtype, **_NO_REMOTE_CODE
        )
    for weights in empty_model.requires_grad_(False).parameters():
        weights.data = weights.new_empty(0)
    return _prepare_model(empty_model, model.name_or_path)


def _load_checkpoint(name: str, dtype: torch.dtype | str, is_multimodal: bool = False) -> PreTrainedModel:
    config = _load_config(name)
    auto_class = AutoModelForImageTextToText if is_multimodal else _choose_auto_class(config)
    model, loading_info = auto_class.from_pretrained(
        resolve_name(name),
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        **_NO_REMOTE_CODE,
    )
    # The causal class of Emu3 cannot read the weight names of a multimodal checkpoint.
    if loading_info["missing_keys"] and auto_class is AutoModelForCausalLM and _has_multimodal_class(config):
        return _load_checkpoint(name, dtype, is_multimodal=True)
    _check_no_missing_weights(name, loading_info)
    # bitsandbytes layers have no gradient for their weights, and transformers dequantizes them only after loading.
    if getattr(model, "quantization_method", None) == "bitsandbytes":
        return model.dequantize()
    return model


def _choose_auto_class(config: PreTrainedConfig) -> Any:
    """Select the causal class, or else the multimodal one of a decoder-only family such as Mistral 3 or Qwen3-VL."""
    is_multimodal_only = _has_multimodal_class(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_multimodal_only else AutoModelForCausalLM


def _has_multimodal_class(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def _check_no_missing_weights(name: str, loading_info: dict[str, Any]) -> None:
    if loading_info["missing_keys"]:
        raise InputError(
            f"{name} lacks weights such as {min(loading_info['missing_keys'])}, which would be filled at random. "
            "Give a complete causal language model."
        )


def resolve_name(name: str) -> str:
    """Return the name under which transformers finds the model `name`."""
    return str(convert_gguf_file(Path(name))) if is_gguf_file(name) else name


def find_base_name(name: str) -> str | None:
    adapter = None if is_gguf_file(name) else find_adapter(name)
    return adapter.base_name if adapter else None


def _load_config(name: str) -> PreTrainedConfig:
    """Load the configuration without the kernels that it names. Raises ValueError if it names a pickle."""
    config = AutoConfig.from_pretrained(resolve_name(name), trust_remote_code=False)
    select_builtin_operators(config, name)
    # RWKV would divide its weights in place on each switch to evaluation, and the parts of a model share them.
    if getattr(config, "rescale_every", 0):
        config.rescale_every = 0
    if "safetensors" not in str(getattr(config, "transformers_weights", None) or "safetensors"):
        raise ValueError("its weights are a pickle")
    return config


def _prepare_model(model: PreTrainedModel, name: str) -> PreTrainedModel:
    # An adapter stores `name_or_path` as its base, and may be loaded from another working directory.
    if is_gguf_file(name):
        # A link's target may lack the suffix.
        model.name_or_path = str(Path(name).absolute())
    else:
        model.name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    # GPT-2 computes its GELU in eight operations. torch has the same function as one.
    for module in list(model.modules()):
        for child_name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, child_name, torch.nn.GELU(approximate="tanh"))
    return model.eval()


def load_meta_model(name: str) -> PreTrainedModel:
    """Build the model `name`, or an adapter's base, on the meta device: it has all modules but no weights."""
    with guard_loading(name):
        if base_name := find_base_name(name):
            return load_meta_model(base_name)
        config = _load_config(name)
        with torch.device("meta"):
            return _choose_auto_class(config).from_config(config, trust_remote_code=False)


def list_model_files(name: str) -> list[Path]:
    """List the configuration and weight files of the downloaded model `name`, then those of an adapter's base."""
    with guard_loading(name):
        if is_gguf_file(name):
            resolve_name(name)
            return [Path(name).absolute()]
        base_name = find_base_name(name)
        config_path = find_config_file(name)
    base_files = list_model_files(base_name) if base_name else []
    return [config_path, *sorted(config_path.parent.glob("*.safetensors")), *base_files]


def get_position_limit(model: PreTrainedModel) -> int:
    """Return the context length of `model`, which may be a meta model, or 2**20 if its config sets none."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    # XLNet gives -1 for no limit.
    return next((limit for limit in limits if limit and limit > 0), 2**20)


def compute_fingerprint(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> str:
    """Hash a strided sample and a checksum of each of `tensors` as `dtype`. Hashing all values is far slower."""
    digest = hashlib.sha256()
    for name, weights in tensors.items():
        flat = weights.detach().flatten().to(dtype)
        sample = flat[:: len(flat) // 4096 + 1].float()
        checksum = flat.view(torch.int16).sum(dtype=torch.int16)
        digest.update(f"{name}{weights.shape}{dtype}{checksum}".encode())
        digest.update(sample.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


@contextmanager
def suppress_library_logging() -> Iterator[None]:
    """Disable the progress bars and the warnings of transformers within the `with` block."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def guard_loading(name: str) -> Iterator[None]:
    """Show a spinner, block kernel downloads, and convert the errors of loading the model `name` to InputError."""
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir() and not is_gguf_file(name):
        raise InputError(f"There is no model directory {name}. Give a directory, or a name on huggingface.co.")
    # Otherwise transformers asks the hub to convert a model without safetensors, publicly, and loads the result.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        with suppress_library_logging(), block_kernel_downloads(), show_spinner(f"Loading {name}"):
            yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise InputError(
            f"Cannot load the model {name!r}: {get_first_line(error).rstrip('.')}. Give a causal language model "
            "with safetensors weights: a directory, or a name on huggingface.co such as openai-community/gpt2."
        ) from error
