"""Reproducible randomness that preserves the state of the caller's generators."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fork_seeded_rng(*keys: int | str) -> Iterator[None]:
    """Seed torch's global generators, which dropout draws from, from `keys`, and restore them on exit."""
    seed = int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:7])
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield
