"""`splitaudit convert`: exported tensors become a capture, one file at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.capture.format import Manifest, Step
from splitaudit.capture.recorder import Recorder
from splitaudit.common.errors import InputError
from splitaudit.common.progress import track_progress
from splitaudit.common.scratch import create_staging_directory
from splitaudit.common.wire import Cut
from splitaudit.config.options import ConvertOptions
from splitaudit.importers.array_files import list_array_files, read_array_step, read_vllm_file
from splitaudit.models.block_identification import (
    MIN_SIMILARITY,
    compute_block_inputs,
    compute_block_similarities,
    find_closer_block,
)
from splitaudit.models.devices import choose_device, choose_search_dtype
from splitaudit.models.loading import load_model
from splitaudit.models.parts import find_blocks, measure_hidden_width

# The layer of an export is identified on the first rows of its first sequences.
SAMPLE_SEQUENCE_COUNT = 8
SAMPLE_LENGTH = 64


def convert_export(options: ConvertOptions) -> int:
    """Write the capture `options.out`, and return its number of sequences. After an error, nothing is written.

    Raises:
        InputError: A file does not fit the layout or the model, or holds another layer than the cut's.
    """
    paths = list_array_files(options.path, options.format)
    if options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        raise InputError(f"{options.out} already exists. Give --out a new directory, or delete this one first.")
    export = _Export(options, paths)
    # The model's path must stay valid in another working directory.
    manifest = Manifest(model=export.model.name_or_path, cut=options.cut, mode=options.mode, defenses=options.defense)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    sequence_count = 0
    with create_staging_directory(options.out.parent) as staging_directory:
        with Recorder(staging_directory / "capture", manifest) as recorder:
            for path, step in track_progress(export.iter_steps(), "Converting", len(paths)):
                try:
                    recorder.add(**step)
                except InputError as error:
                    raise InputError(f"{path}: {error}") from error
                sequence_count += len(step["activation"])
        recorder.path.replace(options.out)
    return sequence_count


class _Export:
    """The files of one export, checked against the model."""

    def __init__(self, options: ConvertOptions, paths: list[Path]) -> None:
        device = choose_device(options.device)
        self.model = load_model(options.model, device, choose_search_dtype(device))
        self._blocks = Cut.parse(options.cut).get_block_range(len(find_blocks(self.model)))
        self._width = measure_hidden_width(self.model)
        self._options = options
        self._paths = paths

    def iter_steps(self) -> Iterator[tuple[Path, Step]]:
        """Yield each file with the arguments of `capture.add`."""
        return self._iter_vllm_steps() if self._options.format == "vllm" else self._iter_array_steps()

    def _iter_vllm_steps(self) -> Iterator[tuple[Path, Step]]:
        """The files do not store which layers they hold, so those are identified by comparison with the model."""
        read_file = partial(read_vllm_file, width=self._width)
        layer_count = read_file(self._paths[0])[0].shape[1]

        def read_request(path: Path) -> tuple[Tensor, Tensor]:
            states, token_ids = read_file(path)
            if states.shape[1] != layer_count:
                raise InputError(
                    f"{path} has hidden_states {[*states.shape]}, after [tokens, {layer_count}, {self._width}] in "
                    f"{self._paths[0]}. Convert each export separately."
                )
            return states, self._check_token_ids(path, token_ids)

        similarities = self._compare_layers(map(read_request, self._paths))
        layer_indices = {"activation": self._select_cut_layer(similarities)}
        for index, values in enumerate(similarities):
            if max(values) == values[self._blocks.stop] > MIN_SIMILARITY:
                layer_indices["response"] = index
        for path in self._paths:
            states, token_ids = read_request(path)
            messages = {message: states[None, :, index] for message, index in layer_indices.items()}
            yield path, messages | {"input_ids": token_ids[None]}

    def _iter_array_steps(self) -> Iterator[tuple[Path, Step]]:
        def iter_sequences() -> Iterator[tuple[Tensor, Tensor]]:
            for path in self._paths[:SAMPLE_SEQUENCE_COUNT]:
                step = read_array_step(path, self._width)
                masks = step.get("attention_mask", step.get("input_ids", torch.empty(0)) >= 0).bool()
                if "input_ids" in step and masks.shape == step["input_ids"].shape == step["activation"].shape[:2]:
                    for rows, token_ids, mask in zip(step["activation"], step["input_ids"], masks, strict=True):
                        yield rows[mask, None], self._check_token_ids(path, token_ids[mask])

        if similarities := self._compare_layers(iter_sequences()):
            self._select_cut_layer(similarities)
        return ((path, read_array_step(path, self._width)) for path in self._paths)

    def _compare_layers(self, sequences: Iterator[tuple[Tensor, Tensor]]) -> list[list[float]]:
        """Return each exported layer's similarity to each block's input, or nothing if no sequence is long enough.

        Args:
            sequences: The `[token_count, layer_count, width]` rows and the `[token_count]` ids of each.
        """
        usable = ((rows[:SAMPLE_LENGTH].clone(), ids[:SAMPLE_LENGTH]) for rows, ids in sequences if len(ids) > 2)
        if not (sample := [*islice(usable, SAMPLE_SEQUENCE_COUNT)]):
            return []
        block_inputs = compute_block_inputs(self.model, [token_ids for _, token_ids in sample])
        layers = zip(*(rows.unbind(1) for rows, _ in sample), strict=True)
        return [compute_block_similarities(block_inputs, frames) for frames in layers]

    def _select_cut_layer(self, similarities: Sequence[list[float]]) -> int:
        """Return the index of the exported layer that enters the server's first block."""
        path, start = self._options.path, self._blocks.start
        if not similarities:
            raise InputError(f"No sequence in {path} has over 2 tokens, so its layers are unknown. Export longer ones.")
        closer_blocks = [find_closer_block(values, start) for values in similarities]
        if indices := [index for index, block in enumerate(closer_blocks) if block is None]:
            return max(indices, key=lambda index: similarities[index][start])
        _, nearest_block = min((abs(block - start), block) for block in closer_blocks if block is not None)
        raise InputError(
            f"{path} holds the hidden state after {nearest_block} blocks, and --cut {self._options.cut} needs that "
            f"after {start}. Give --cut {nearest_block}, or export the input of block {start} "
            f"(in vLLM, layer id {start})."
        )

    def _check_token_ids(self, path: Path, token_ids: Tensor) -> Tensor:
        vocabulary_size = len(self.model.get_input_embeddings().weight)
        if token_ids.is_floating_point() or ((token_ids.long() < 0) | (token_ids.long() >= vocabulary_size)).any():
            raise InputError(f"The token ids of {path} are not integers below {vocabulary_size:,}. Check --model.")
        return token_ids.long()
