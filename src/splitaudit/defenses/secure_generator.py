"""Randomness that the server cannot predict.

Torch's CPU generator keeps 32 bits of its seed, few enough to try them all and subtract the noise.
"""

import hashlib
import math
import os

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor


class SecureGenerator:
    """A ChaCha20 stream. With no key it takes one from the operating system."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = self._root_key = hashlib.sha256(os.urandom(32) if key is None else key).digest()
        self._stream = Cipher(algorithms.ChaCha20(self._key, bytes(16)), mode=None).encryptor()

    def derive(self, *labels: int | str) -> "SecureGenerator":
        """An independent stream, the same for the same labels."""
        derived = SecureGenerator(self._key + repr(labels).encode())
        derived._root_key = self._root_key
        return derived

    def derive_for_run(self, label: str) -> "SecureGenerator":
        """A stream that is the same in every step of a run: it depends only on `label` and the first generator."""
        return SecureGenerator(self._root_key + f"run {label}".encode())

    def uniform(self, *shape: int) -> Tensor:
        """Float64, strictly between 0 and 1."""
        raw = bytearray(self._stream.update(bytes(4 * math.prod(shape))))
        return (torch.frombuffer(raw, dtype=torch.int32).double().view(shape) + 0.5) / 2**32 + 0.5

    def normal_like(self, like: Tensor) -> Tensor:
        return (math.sqrt(2) * (2 * self.uniform(*like.shape) - 1).erfinv()).to(like)

    def laplace_like(self, like: Tensor) -> Tensor:
        """Of scale 1, and so of variance 2."""
        centered = 2 * self.uniform(*like.shape) - 1
        return (-centered.sign() * (-centered.abs()).log1p()).to(like)

    def permutation(self, count: int) -> Tensor:
        return self.uniform(count).argsort()

    def rotation(self, *shape: int) -> Tensor:
        """Uniformly random orthogonal matrices in float32. The last two entries of `shape` must be equal."""
        factor, triangle = torch.linalg.qr(self.normal_like(torch.empty(shape)))
        # QR fixes signs by a convention that favors some rotations. Undoing it makes them uniform.
        return factor * triangle.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
