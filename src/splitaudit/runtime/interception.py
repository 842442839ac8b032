"""Process-wide changes that hold while any recorder is attached, so that no traffic bypasses its hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from splitaudit.runtime.passes import CacheContent

# On a cache: by recorder id, the `CacheContent`. As an attribute, it follows a deep copy of the cache.
CONTENTS_ATTRIBUTE = "_splitaudit_contents"

# Each method of `transformers.Cache` that changes the batch, as a function of the batch indices and its argument.
_BATCH_OPERATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "reorder_cache": lambda indices, selection: indices[torch.as_tensor(selection).cpu()],
    "batch_select_indices": lambda indices, selection: indices[torch.as_tensor(selection).cpu()],
    "batch_repeat_interleave": lambda indices, repeats: indices.repeat_interleave(repeats),
}

_active_changes = ExitStack()
_recorder_count = 0


@contextmanager
def intercept_libraries() -> Iterator[None]:
    """Run compiled code eagerly, and track the batch operations of caches. Recorders may close in any order."""
    global _recorder_count
    if not _recorder_count:
        from transformers import Cache

        # Compiled code does not notice hooks that are added later, and `fullgraph=True` rejects ours.
        _active_changes.enter_context(torch.compiler.set_stance("force_eager"))
        for name, operation in _BATCH_OPERATIONS.items():
            method = getattr(Cache, name)
            _active_changes.callback(setattr, Cache, name, method)
            setattr(Cache, name, _track_operation(method, operation))
    _recorder_count += 1
    try:
        yield
    finally:
        _recorder_count -= 1
        if not _recorder_count:
            _active_changes.close()


def _track_operation(method: Callable, operation: Callable[[Tensor, Any], Tensor]) -> Callable:
    @wraps(method)
    def call_method(cache: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(cache, *args, **kwargs)
        [argument] = [*args, *kwargs.values()]
        contents = getattr(cache, CONTENTS_ATTRIBUTE, {})
        for recorder_id, content in contents.items():
            contents[recorder_id] = content and CacheContent(
                content.last_pass, operation(content.batch_indices, argument)
            )
        return result

    return call_method
