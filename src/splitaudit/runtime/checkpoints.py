"""Checkpoints of both sides, stored by the client.

The server stores nothing between sessions. One directory holds the same step of both sides, so they can
never resume from different steps, and any server with the same blocks can continue the run.
"""

import errno
from collections.abc import Iterator
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.files import create_private_directory, write_file
from splitaudit.common.ownership import (
    OUTPUT_MANIFEST,
    create_archive_directory,
    list_files,
    path_exists,
    record_outputs,
    select_unmodified_outputs,
)
from splitaudit.common.scratch import create_staging_directory
from splitaudit.runtime.client import Client
from splitaudit.runtime.optimizer import STATE_FIELDS, add_adapters
from splitaudit.runtime.protocol import State, StateField
from splitaudit.runtime.replicas import ReplicaFlag

FORMAT_VERSION = 1
_CHECKPOINT_MARKERS = ("progress.json", "client.safetensors")


class Progress(BaseModel):
    version: int = FORMAT_VERSION
    losses: list[float] = []
    flags: list[ReplicaFlag] = []


def save_checkpoint(directory: Path, client: Client, losses: list[float]) -> None:
    """Write `directory/checkpoint-STEP`, then delete earlier checkpoints except for added or edited files."""
    with create_staging_directory(directory) as staging_directory:
        staged = create_private_directory(staging_directory / "checkpoint")
        _save_tensors(_get_client_state(client), staged / "client.safetensors")
        _save_tensors(client.defenses.state_dict(), staged / "defenses.safetensors")
        for name in client.server_shapes:
            fields: dict[str, Tensor] = {field: fetch_server_state(client, name, field) for field in STATE_FIELDS}
            _save_tensors(fields, staged / f"server.{name}.safetensors")
        progress = Progress(losses=losses, flags=[*client.servers.flags.values()])
        write_file(staged / "progress.json", progress.model_dump_json())
        record_outputs(staged, list_files(staged))
        destination = directory / f"checkpoint-{len(losses):09d}"
        if path_exists(destination):
            # The user's files from a checkpoint of this step, before the run was started over.
            destination.rename(create_archive_directory(directory) / destination.name)
        previous_checkpoints = _list_checkpoints(directory)
        staged.rename(destination)
    for checkpoint in previous_checkpoints:
        _remove_checkpoint(checkpoint)


def restore_checkpoint(directory: Path, client: Client) -> list[float]:
    """Restore both sides from the latest checkpoint in `directory`, if there is one.

    Returns:
        The loss of each step up to the checkpoint.

    Raises:
        InputError: The checkpoint is damaged, or has a newer format version.
    """
    if not (checkpoints := _list_checkpoints(directory)):
        return []
    latest = checkpoints[-1]
    try:
        progress = Progress.model_validate_json((latest / "progress.json").read_bytes())
        if progress.version > FORMAT_VERSION:
            raise InputError(f"{latest} was written by a newer release. Upgrade splitaudit.")
        client_state = load_file(latest / "client.safetensors")
        for key, value in _get_client_state(client).items():
            value.copy_(client_state[key])
        defenses = load_file(latest / "defenses.safetensors")
        client.defenses.load_state_dict({name: value.to(client.device) for name, value in defenses.items()})
        for name in client.server_shapes:
            fields = load_file(latest / f"server.{name}.safetensors")
            for field in STATE_FIELDS:
                client.servers.send_request(State(name=name, field=field), {"rows": fields[field]})
    except (FileNotFoundError, SafetensorError, ValidationError, KeyError) as error:
        raise InputError(
            f"The checkpoint {latest} is damaged ({get_first_line(error)}). Restore it, or delete it to start over."
        ) from error
    client.servers.flags |= {flag.server: flag for flag in progress.flags}
    client.step = len(progress.losses)
    return progress.losses


def fetch_server_state(client: Client, name: str, field: StateField) -> Tensor:
    """Return the server's weight tensor `name`, or one `field` of its optimizer state."""
    shape = torch.Size() if field == "step" else client.server_shapes[name]
    return client.servers.send_request(State(name=name, field=field), shape=shape)


def iterate_trained_weights(client: Client) -> Iterator[tuple[str, Tensor]]:
    """Yield the trained weights of both sides, under their names in the full model."""
    yield from client.optimizer.weights.items()
    yield from ((name, fetch_server_state(client, name, "weights")) for name in client.server_shapes)


@torch.no_grad()
def load_trained_weights(full_model: PreTrainedModel, client: Client) -> nn.Module:
    """Copy both sides' weights into `full_model`. Return it, or peft's wrapper of it under LoRA."""
    wrapped = add_adapters(full_model, client.training_config) if client.training_config.tune == "lora" else full_model
    for name, weights in iterate_trained_weights(client):
        full_model.get_parameter(name).copy_(weights)
    return wrapped


def _get_client_state(client: Client) -> dict[str, Tensor]:
    """Return the trained weights of the client and its defenses with their optimizer state, without a copy."""
    optimizers = {f"defense {index}/": optimizer for index, optimizer in client.defense_optimizers.items()}
    return {
        f"{prefix}{name}/{field}": optimizer.get_state(name, field)
        for prefix, optimizer in ({"": client.optimizer} | optimizers).items()
        for name in optimizer.weights
        for field in STATE_FIELDS
    }


def _list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in step order. A directory with only the user's files is not a checkpoint."""
    candidates = sorted(directory.glob("checkpoint-" + "[0-9]" * 9))
    return [path for path in candidates if any((path / name).exists() for name in _CHECKPOINT_MARKERS)]


def _remove_checkpoint(checkpoint: Path) -> None:
    for file in select_unmodified_outputs(checkpoint, list_files(checkpoint)):
        file.unlink()
    (checkpoint / OUTPUT_MANIFEST).unlink(missing_ok=True)
    if not checkpoint.is_symlink() and not any(checkpoint.iterdir()):
        checkpoint.rmdir()


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: value.contiguous() for name, value in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(errno.EIO, f"Cannot write {path}: {get_first_line(error)}") from error
    path.chmod(0o600)
