"""Merging a peft adapter into its base model, with every weight applied."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file

from splitaudit.common.errors import InputError, get_first_line

WEIGHTS_FILE = "adapter_model.safetensors"
# The names under which a multimodal model holds its text decoder.
_DECODER_NAMES = {"language_model", "text_model"}
# Merging may change the logits by this fraction of their norm, or by this many rounding errors of the dtype.
_MERGE_TOLERANCE = 1e-3
_MERGE_TOLERANCE_IN_EPS = 16


@dataclass(frozen=True)
class Adapter:
    name: str
    # The local directory that holds the adapter's configuration and weights.
    directory: Path
    base_name: str

    def targets_multimodal_model(self) -> bool:
        """Return whether the weights are named after a model in which the text decoder is a submodule."""
        with safe_open(self.directory / WEIGHTS_FILE, "pt") as weights_file:
            weight_names = weights_file.keys()
        return any(_DECODER_NAMES.intersection(name.split(".")) for name in weight_names)


def find_adapter(name: str) -> Adapter | None:
    """Return the adapter in the directory or hub repository `name`, or None if it holds no adapter.

    Raises:
        InputError: If the adapter's base model is missing or ambiguous.
        OSError: If the adapter has no safetensors weights. peft would unpickle any others.
    """
    if not (config_path := find_adapter_config_file(name)):
        return None
    cached_file(name, WEIGHTS_FILE)
    directory = Path(config_path).parent
    config = json.loads(Path(config_path).read_bytes())
    base_name = config.get("base_model_name_or_path")
    if not base_name or Path(base_name).resolve() == directory.resolve():
        raise InputError(
            f"The adapter {name} names no separate base model. Set base_model_name_or_path in {config_path}."
        )
    if Path(name).is_dir() and (directory / "config.json").exists() and any(directory.glob("model*.safetensors")):
        raise InputError(
            f"{name} holds both a full model and an adapter of {base_name}, and transformers and peft would apply "
            "the adapter to different weights. Give a directory that holds only one of the two."
        )
    if config.get("revision") and not Path(base_name).is_dir():
        patterns = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", WEIGHTS_FILE]
        base_name = snapshot_download(base_name, revision=config["revision"], allow_patterns=patterns)
    return Adapter(name, directory, base_name)


def find_adaptable_layers(blocks: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers of `blocks` that can take a LoRA adapter, by name."""
    layers = {}
    for name, layer in blocks.named_modules():
        if not isinstance(layer, nn.Linear | Conv1D):
            continue
        parent_name, _, attribute = name.rpartition(".")
        # A Mamba mixer, which has the skip weight `D`, uses these weights directly and would bypass their adapters.
        is_bypassed = attribute in ("out_proj", "dt_proj") and hasattr(blocks.get_submodule(parent_name), "D")
        # A family's own subclass may not be a linear map: Llama 4's router returns a tuple.
        is_custom = type(layer).__name__.endswith(("Router", "GroupedLinear"))
        if not is_bypassed and not is_custom:
            layers[name] = layer
    return layers


@torch.no_grad()
def merge_adapter(base_model: PreTrainedModel, adapter: Adapter) -> PreTrainedModel:
    """Merge `adapter` into `base_model` in place, and return the merged model.

    Raises:
        InputError: If a weight has no counterpart in the model or in the adapter, or if the merged model
            does not compute what the model with the adapter does.
    """
    from peft import PeftConfig, PeftModel

    try:
        with warnings.catch_warnings(action="ignore"):
            config = PeftConfig.from_pretrained(str(adapter.directory))
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise ValueError("it is a prompt adapter")
            _resize_vocabulary(base_model, adapter)
            peft_model = PeftModel(base_model, config)
            # `PeftModel.from_pretrained` only warns of the mismatches that `load_adapter` returns.
            load_result = peft_model.load_adapter(str(adapter.directory), "default", torch_device="cpu")
            if unexpected_keys := _drop_duplicate_keys(load_result.unexpected_keys, adapter):
                raise ValueError(f"its weight {min(unexpected_keys)} matches no layer")
            if load_result.missing_keys:
                raise ValueError(f"it lacks the weight {min(load_result.missing_keys)}")
            input_ids = torch.arange(1, 9)[None]
            expected_logits = base_model.eval()(input_ids=input_ids, use_cache=False).logits.float()
            _untie_adapted_embeddings(base_model)
            merged_model = peft_model.merge_and_unload()
            logits = merged_model(input_ids=input_ids, use_cache=False).logits.float()
        layers = (merged_model.get_input_embeddings(), merged_model.get_output_embeddings())
        if any(layer.weight[-1].isnan().any() for layer in layers):
            raise ValueError("it adds tokens, and lacks their rows of the embeddings or of the output head")
        tolerance = max(_MERGE_TOLERANCE, _MERGE_TOLERANCE_IN_EPS * torch.finfo(merged_model.dtype).eps)
        if not (logits - expected_logits).norm() <= tolerance * expected_logits.norm():
            raise ValueError("merging it changes the model's output")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot merge the adapter {adapter.name} into {adapter.base_name}: {get_first_line(error).rstrip('.:')}. "
            "Check base_model_name_or_path in adapter_config.json, or give the fine-tuned model with full weights."
        ) from error
    return merged_model


def _resize_vocabulary(model: PreTrainedModel, adapter: Adapter) -> None:
    """Resize `model` to the embeddings that `adapter` holds, if any. Added rows are NaN until they are loaded."""
    embeddings = model.get_input_embeddings()
    layer_name = next(name for name, layer in model.named_modules() if layer is embeddings).rpartition(".")[2]
    pattern = re.compile(rf"\.{layer_name}(\.token_adapter)?(\.base_layer)?\.weight$")
    with safe_open(adapter.directory / WEIGHTS_FILE, "pt") as weights_file:
        sizes = [weights_file.get_slice(name).get_shape()[0] for name in filter(pattern.search, weights_file.keys())]
    base_size = len(embeddings.weight)
    if sizes and sizes[0] != base_size:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[base_size:] = torch.nan


def _drop_duplicate_keys(unexpected_keys: list[str], adapter: Adapter) -> list[str]:
    """Remove the second copies of loaded weights, which peft writes when it saves resized embeddings."""
    with safe_open(adapter.directory / WEIGHTS_FILE, "pt") as weights_file:
        stored_keys = set(weights_file.keys())
        loaded_keys = stored_keys - set(unexpected_keys)

        def is_duplicate(key: str) -> bool:
            if not key.endswith((".modules_to_save.weight", ".trainable_tokens_delta")) or key not in stored_keys:
                return False
            weights = weights_file.get_tensor(key)
            return any(torch.equal(weights, weights_file.get_tensor(other)) for other in loaded_keys)

        return [key for key in unexpected_keys if not is_duplicate(key)]


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Copy a tied head's weight if it or the embedding has an adapter, which merging would add to both."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if (embedding, head) != layers and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
