"""Reading one file of exported tensors. docs/runtimes.md gives the layouts. Nothing is unpickled."""

import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from splitaudit.capture.format import MAX_ELEMENTS, SEQUENCE_KEYS, Step
from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.wire import MESSAGES

SUFFIXES_BY_FORMAT = {"vllm": (".safetensors",), "arrays": (".safetensors", ".npz", ".npy", ".f32")}
MAX_FILE_BYTES = 4 * MAX_ELEMENTS


def list_array_files(path: Path, export_format: str) -> list[Path]:
    """Return `path`, or the files of `export_format` directly in it, with numbers in their names in numeric order."""
    suffixes = SUFFIXES_BY_FORMAT[export_format]
    if not path.exists():
        raise InputError(f"There is no file or directory {path}. Give the one that holds the exported tensors.")
    candidates = path.iterdir() if path.is_dir() else [path]
    paths = [file for file in candidates if file.suffix.lower() in suffixes and file.name[0] != "." and file.is_file()]
    if not paths:
        raise InputError(f"{path} holds no {' or '.join(suffixes)} file. Check the path, and --format.")
    return sorted(paths, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def read_vllm_file(path: Path, width: int) -> tuple[Tensor, Tensor]:
    """Return the `[token_count, layer_count, width]` hidden states and the `[token_count]` ids of one request."""
    tensors = _read_tensors(path, width)
    states, token_ids = tensors.get("hidden_states"), tensors.get("token_ids")
    if states is None or token_ids is None or states.ndim != 3 or not states.numel():
        is_valid = False
    else:
        is_valid = states.shape[2] == width and token_ids.shape == states.shape[:1] and states.is_floating_point()
    if not is_valid:
        raise InputError(
            f"{path} holds {_describe_tensors(tensors)}, and vLLM's layout for this model is hidden_states "
            f"[tokens, layers, {width}] with token_ids [tokens]. Check --model and --format."
        )
    return tensors["hidden_states"], tensors["token_ids"]


def read_array_step(path: Path, width: int) -> Step:
    """Return the arguments of `capture.add` that `path` holds, each with a batch dimension."""
    tensors = _read_tensors(path, width)
    shapes = [tensors[name].shape for name in (*MESSAGES, "residual") if name in tensors]
    if "activation" not in tensors or len({*shapes}) > 1 or len(shapes[0]) not in (2, 3) or shapes[0][-1] != width:
        raise InputError(
            f"{path} holds {_describe_tensors(tensors)}, and the layout for this model is activation "
            f"[tokens, {width}] or [batch, tokens, {width}], with any other message in the same shape. Check --model."
        )
    if "residual" in tensors:
        tensors["activation"] = tensors["activation"].float() + tensors.pop("residual").float()
    if (token_path := path.with_suffix(".tokens")).is_file():
        tensors["input_ids"] = _read_token_ids(token_path, shapes[0][:-1])
    if len(shapes[0]) == 3:
        return tensors
    return {key: value.reshape(-1) if key in SEQUENCE_KEYS else value[None] for key, value in tensors.items()}


def _read_tensors(path: Path, width: int) -> Step:
    suffix = path.suffix.lower()
    _check_size(path, path.stat().st_size)
    try:
        if suffix == ".safetensors":
            return _widen_unsigned(load_file(path))
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
            with np.load(path, allow_pickle=False) as archive:
                arrays = dict(archive)
        elif suffix == ".npy":
            arrays = {"activation": np.lib.format.open_memmap(path, "r")}
        elif path.stat().st_size % (4 * width):
            raise InputError(
                f"{path} has {path.stat().st_size:,} bytes, and [tokens, {width}] in float32 is a multiple of "
                f"{4 * width:,}. Check --model, and write no header."
            )
        else:
            arrays = {"activation": np.fromfile(path, "<f4").reshape(-1, width)}
        native_arrays = {key: np.array(array, array.dtype.newbyteorder("=")) for key, array in arrays.items()}
        return _widen_unsigned({key: torch.from_numpy(array) for key, array in native_arrays.items()})
    except InputError:
        raise
    except (SafetensorError, ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is no {suffix} file of numbers ({get_first_line(error)}). Export it again, without pickle."
        ) from error


def _widen_unsigned(tensors: Step) -> Step:
    """torch has few operators for these types."""
    unsigned_types = torch.uint16, torch.uint32, torch.uint64
    return {key: value.long() if value.dtype in unsigned_types else value for key, value in tensors.items()}


def _read_token_ids(path: Path, shape: torch.Size) -> Tensor:
    _check_size(path, path.stat().st_size)
    words = re.findall(r"[^\s,;\[\]]+", path.read_text(encoding="utf-8-sig", errors="replace"))
    if len(words) != shape.numel() or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise InputError(f"{path} has {len(words):,} entries. Give {shape.numel():,} token ids, one for each row.")
    return torch.tensor([*map(int, words)]).view(shape)


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{path} holds over {MAX_FILE_BYTES // 2**30} GiB. Export one file for each sequence.")


def _describe_tensors(tensors: Step) -> str:
    return ", ".join(f"{key} {[*value.shape]}" for key, value in sorted(tensors.items())[:8]) or "no tensor"
