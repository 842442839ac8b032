"""Choosing the device, and the precision and the batch sizes that suit it."""

import torch

from splitaudit.common.errors import InputError, get_first_line


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" selects CUDA if it is available. Raises InputError if it is unusable."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} cannot be used ({get_first_line(error)}). Try cpu.") from error


def choose_model_dtype(name: str, device: torch.device, needs_float32: bool) -> torch.dtype:
    """Return the dtype of the audited model.

    Args:
        name: The name of a torch dtype, or "auto".
        needs_float32: Whether "auto" must select float32, as in training: small updates round to zero in 16 bits.
    """
    if name != "auto":
        return getattr(torch, name)
    return torch.float32 if needs_float32 or device.type == "cpu" else choose_search_dtype(device)


def choose_search_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of the attacker's model: bfloat16 if `device` supports it natively, and otherwise float32."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def scale_batch_size(cpu_batch_size: int, device: torch.device) -> int:
    """Scale `cpu_batch_size`, which fits a CPU's caches, by one for each 4 GiB of GPU memory, up to 16."""
    if device.type != "cuda":
        return cpu_batch_size
    return cpu_batch_size * max(1, min(16, torch.cuda.get_device_properties(device).total_memory // 2**32))
