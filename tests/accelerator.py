"""A device that computes on the CPU and keeps CUDA's rules: its tensors mix with no others, and reading one waits.

It shows where a tensor is left on the wrong side. It says nothing of a GPU's speed, memory or rounding.
Importing it changes torch for good, so it needs a process of its own.
"""

from collections import Counter
from functools import cache

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
# A module that moves to CUDA keeps its parameters, and so its ties.
torch.__future__.set_swap_module_params_on_conversion(True)
DEVICE, HOST, aten = torch.device("mock:0"), torch.device("cpu"), torch.ops.aten
_CPU_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = ("index", "index_put_", "_index_put_impl_")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")
# Their results, or the sizes of their results, must reach the host.
_SYNCHRONIZING = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "equal")
waits = Counter()


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _view_on_host(value):
    """The same memory, seen from the CPU."""
    if _is_on_device(value):
        memory = value.untyped_storage().host
        return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())
    return HOST if isinstance(value, torch.device) else value


def _view_on_device(value, target=None):
    if not isinstance(value, torch.Tensor):
        return value
    host = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    memory.host = host
    target = torch._C._acc.create_empty_tensor((0,), value.dtype) if target is None else target
    layout = (memory, value.storage_offset(), value.shape, value.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_DISPATCH_KEYS, target, *layout)


def _map_nested(function, value):
    return [_map_nested(function, item) for item in value] if isinstance(value, list | tuple) else function(value)


def _check_operands(name, args, tensors):
    if name in _INDEXING:
        waits[name] += any(_is_on_device(index) and index.dtype == torch.bool for index in args[1])
        tensors = [args[0], *(value for value in args[2:] if isinstance(value, torch.Tensor))]
    waits[name] += name in _SYNCHRONIZING
    if any(tensor.dim() and not _is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")
    if name in _PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for {tensors[0].dtype}")


@cache
def _get_tensor_argument_indices(operator):
    return {index for index, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor"}


def _run_operator(operator, *args, **kwargs):
    owners = {}

    def move_to_host(value):
        host = _view_on_host(value)
        if isinstance(value, torch.Tensor):
            owners[id(host)] = value
        return host

    def move_to_device(result):
        item = owners.get(id(result))
        return item if item is not None and item.shape == result.shape else _view_on_device(result, item)

    # A plain number may arrive where the schema names a tensor.
    tensors = _get_tensor_argument_indices(operator)
    arguments = [
        torch.tensor(v) if index in tensors and isinstance(v, int | float) else v for index, v in enumerate(args)
    ]
    host_args, host_kwargs = (
        _map_nested(move_to_host, arguments),
        {key: _map_nested(move_to_host, value) for key, value in kwargs.items()},
    )
    _check_operands(operator.overloadpacket.__name__, args, [*owners.values()])
    results = _map_nested(move_to_device, operator(*host_args, **host_kwargs))
    return tuple(results) if len(operator._schema.returns) > 1 else results


def _copy_tensor(source, target, non_blocking=False):
    waits["copy"] += not _is_on_device(target)
    _view_on_host(target).copy_(_view_on_host(source))
    return target


def _clone_storage(memory, original_clone=torch.UntypedStorage.clone):
    """The device has no allocator of its own."""
    if memory.device.type != DEVICE.type:
        return original_clone(memory)
    return _view_on_device(torch.empty(0, dtype=torch.uint8).set_(memory.host.clone())).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_fallback_library, _library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback_library.fallback(_run_operator, "PrivateUse1")
_library.impl("_copy_from", _copy_tensor, "PrivateUse1")
for _view in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage_storage_offset,
):
    _library.impl(_view, lambda *args, view=_view: view.redispatch(_CPU_DISPATCH_KEYS, *args), "PrivateUse1")
