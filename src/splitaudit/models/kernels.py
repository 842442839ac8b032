"""Preventing transformers from downloading kernels, which are remote code that would run on the user's text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NoReturn
from unittest.mock import patch

from transformers import PreTrainedConfig
from transformers.integrations import hub_kernels
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils import is_kernels_available

from splitaudit.common.errors import InputError

# Quantization methods whose layers may download a kernel in their first forward pass, by whether
# transformers can dequantize their weights instead.
_DEQUANTIZED_METHODS = ("fp8", "mxfp8", "mxfp4", "metal", "compressed-tensors")
_KERNEL_ONLY_METHODS = ("eetq", "fbgemm_fp8", "gguf", "nvfp4")
# Methods that need the optional package of the same name.
_PACKAGE_METHODS = ("bitsandbytes", "compressed-tensors")


@contextmanager
def block_kernel_downloads() -> Iterator[None]:
    """Make every request for a hub kernel fail as if the kernel did not exist.

    Neither `use_kernels=False` nor `USE_HUB_KERNELS` covers these requests: importing GPT-Neo's module and
    constructing an RWKV layer each call `get_kernel` directly. Both fall back to PyTorch if it fails.
    """

    def reject_kernel(*args: Any, **kwargs: Any) -> NoReturn:
        raise FileNotFoundError("it needs a kernel from the hub, which is remote code")

    with ExitStack() as stack:
        stack.enter_context(patch.object(hub_kernels, "get_kernel", reject_kernel))
        if is_kernels_available():
            stack.enter_context(patch("kernels.get_kernel", reject_kernel))
        yield


def get_quantization_config(config: PreTrainedConfig) -> dict[str, Any] | None:
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def select_builtin_operators(config: PreTrainedConfig, name: str) -> None:
    """Change `config` in place so that the forward pass of the model `name` needs no kernel from the hub.

    Raises:
        InputError: If the weights are quantized by a method that needs such a kernel, or by an unknown one,
            whose weights transformers would load without their scales; or if the method's package is missing.
    """
    text_config = config.get_text_config(decoder=True)
    # These setters reach every sub-configuration. Depending on the release, sdpa ignores or rejects a softcap.
    config._attn_implementation = "eager" if getattr(text_config, "attn_logit_softcapping", None) else None
    config._experts_implementation = None
    if not (quantization := get_quantization_config(config)):
        return
    method = quantization.get("quant_method")
    if method in _PACKAGE_METHODS and find_spec(method.replace("-", "_")) is None:
        raise InputError(f"{name} is quantized with {method}, which is not installed. Run `pip install {method}`.")
    if method in _DEQUANTIZED_METHODS:
        quantization["dequantize"] = True
    elif method in _KERNEL_ONLY_METHODS or not AutoHfQuantizer.supports_quant_method(quantization):
        raise InputError(
            f"{name} is quantized with {method!r}, which transformers cannot run without remote code. "
            "Give a checkpoint of this model with float32, bfloat16 or float16 weights."
        )
