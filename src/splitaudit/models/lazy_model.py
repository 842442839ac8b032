"""A model that is loaded in two stages: the weights before the cut at once, and the other weights on demand."""

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from transformers import PreTrainedModel

from splitaudit.common.errors import InputError
from splitaudit.common.files import hash_file_metadata
from splitaudit.common.wire import Cut
from splitaudit.models.device_map import move_to_devices, plan_device_map
from splitaudit.models.gguf_files import is_gguf_file
from splitaudit.models.loading import create_empty_model, list_model_files, load_memory_mapped_model, load_model
from splitaudit.models.parts import find_blocks

# The models that are in use, by name, device and dtype. Their weights are frozen, so anything may share them.
_LOADED_MODELS: WeakValueDictionary[tuple[str, torch.device, torch.dtype], "LazyModel"] = WeakValueDictionary()


@dataclass
class LazyModel:
    # Until `load_full_model` is called, the parameters in `unloaded_parameter_names` are empty.
    partial_model: PreTrainedModel
    files: list[Path] = field(default_factory=list)
    unloaded_parameter_names: list[str] = field(default_factory=list)
    # A model with no `files` was trained on the private text, so the tensors that attacks derive from it are cached
    # here and not on disk.
    derived_tensors: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.file_signature = hash_file_metadata(self.files)

    @classmethod
    def load(cls, name: str, device: torch.device, dtype: torch.dtype, cut: Cut) -> "LazyModel":
        """Load the model `name` except for its output head and the blocks from `cut` on. An adapter is loaded fully.

        Raises:
            InputError: If the model cannot be loaded, or if `cut` is out of range.
        """
        mapped_model = load_memory_mapped_model(name)
        if mapped_model is None:
            lazy_model = cls(load_model(name, device, dtype).requires_grad_(False), list_model_files(name))
            _LOADED_MODELS[name, device, dtype] = lazy_model
            return lazy_model
        blocks = find_blocks(mapped_model)
        # The first block is always needed: it is run once to determine the return type of the blocks.
        start = max(1, cut.get_block_range(len(blocks)).start)
        deferred = {*blocks[start:].parameters(), mapped_model.get_output_embeddings().weight}
        deferred -= {*blocks[:start].parameters(), mapped_model.get_input_embeddings().weight}
        parameters = dict(mapped_model.named_parameters())
        device_map = plan_device_map(mapped_model, device, dtype)
        lazy_model = cls(
            partial_model=move_to_devices(create_empty_model(mapped_model, dtype), device, device_map),
            files=list_model_files(name),
            unloaded_parameter_names=[key for key, weights in parameters.items() if weights in deferred],
        )
        lazy_model._load_parameters(mapped_model, [key for key in parameters if parameters[key] not in deferred])
        _LOADED_MODELS[name, device, dtype] = lazy_model
        return lazy_model

    def load_full_model(self) -> PreTrainedModel:
        """Load the remaining parameters into `partial_model`, and return it.

        Raises:
            InputError: If the model's files changed since `load`.
        """
        if self.unloaded_parameter_names:
            is_unchanged = hash_file_metadata(self.files) == self.file_signature
            source = self.files[0] if is_gguf_file(str(self.files[0])) else self.files[0].parent
            mapped_model = load_memory_mapped_model(str(source)) if is_unchanged else None
            if mapped_model is None:
                raise InputError(
                    f"{self.partial_model.name_or_path} changed during the run. Use a copy that nothing writes to."
                )
            self._load_parameters(mapped_model, self.unloaded_parameter_names)
            self.unloaded_parameter_names = []
        return self.partial_model

    def _load_parameters(self, mapped_model: PreTrainedModel, parameter_names: list[str]) -> None:
        for name in parameter_names:
            weights = self.partial_model.get_parameter(name)
            weights.data = mapped_model.get_parameter(name).data.to(weights)


def load_frozen_model(name: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Like `load_model`, but shares the weights of a `LazyModel` that has them. The caller must not change them."""
    loaded = _LOADED_MODELS.get((name, device, dtype))
    if loaded and loaded.file_signature == hash_file_metadata(list_model_files(name)):
        return loaded.load_full_model()
    return load_model(name, device, dtype)


def load_own_blocks(
    mapped_model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    block_indices: Container[int],
    with_head: bool,
) -> PreTrainedModel:
    """Load the weights that one side of a remote split runs. All others stay memory-mapped, as in `mapped_model`.

    The embeddings and the first block are always loaded, as building the parts runs them once.
    """
    blocks = find_blocks(mapped_model)
    own_blocks = torch.nn.ModuleList(block for index, block in enumerate(blocks) if not index or index in block_indices)
    foreign = {*blocks.parameters(), *(() if with_head else mapped_model.get_output_embeddings().parameters())}
    foreign -= {*own_blocks.parameters(), mapped_model.get_input_embeddings().weight}
    device_map = plan_device_map(mapped_model, device, dtype, block_indices)
    model = move_to_devices(create_empty_model(mapped_model, dtype), device, device_map)
    for name, source in mapped_model.named_parameters():
        weights = model.get_parameter(name)
        weights.data = source.data if source in foreign else source.data.to(weights)
    return model
