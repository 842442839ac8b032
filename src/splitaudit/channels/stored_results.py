"""The results of finished attacks and probes, kept in the run directory so that a rerun does not repeat them."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from splitaudit.attacks.base import Attack, Guess, Knowledge, Traffic
from splitaudit.attacks.cache import Tensors
from splitaudit.common.files import create_private_directory, write_file


@dataclass(frozen=True)
class ResultStore:
    """A result is found by a hash of all that it was computed from, so a stale one is never used.

    Attributes:
        directory: With None, nothing is stored.
        identity: Stands for the inputs that are the same for all results: the release, the options and the weights.
    """

    directory: Path | None = None
    identity: str = ""
    _used_paths: set[Path] = field(default_factory=set)

    def load_or_compute(self, name: str, inputs: Iterable[Tensor], compute: Callable[[], Tensors]) -> Tensors:
        if not self.directory:
            return compute()
        digest = hashlib.sha256(f"{self.identity} {name}".encode())
        for tensor in inputs:
            digest.update(f"{tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        path = create_private_directory(self.directory) / f"{digest.hexdigest()}.safetensors"
        self._used_paths.add(path)
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError):
            tensors = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in compute().items()}
        write_file(path, save(tensors))
        return tensors

    def wrap_attack(self, name: str, attack: Attack) -> Attack:
        """Return `attack`, with its guess for each chunk of traffic stored."""

        def run_stored_attack(traffic: Traffic, knowledge: Knowledge) -> Guess:
            def compute_guess() -> Tensors:
                fields = vars(attack(traffic, knowledge))
                tensors = {key: value for key, value in fields.items() if isinstance(value, Tensor)}
                return tensors | {"other": encode_json({key: fields[key] for key in fields.keys() - tensors.keys()})}

            inputs = traffic.layout.lengths, traffic.layout.positions, *traffic.messages.values()
            tensors = self.load_or_compute(
                f"{name} {[*traffic.messages]} {len(knowledge.defenses)}", inputs, compute_guess
            )
            fields = decode_json(tensors.pop("other"))
            fields.update({key: value.to(knowledge.device) for key, value in tensors.items()})
            return Guess(**fields)

        return run_stored_attack if self.directory else attack

    def remove_unused_results(self) -> None:
        for path in self.directory.glob("[0-9a-f]" * 64 + ".safetensors") if self.directory else ():
            if path not in self._used_paths:
                path.unlink()


def encode_json(values: dict) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(values, default=bool).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> dict:
    return json.loads(tensor.numpy().tobytes())
