"""Saving a trained split model as one model."""

import shutil
import warnings
from pathlib import Path

import torch
from safetensors.torch import save
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.files import create_private_directory, write_file
from splitaudit.common.ownership import (
    create_archive_directory,
    list_files,
    path_exists,
    record_outputs,
    select_unmodified_outputs,
)
from splitaudit.common.scratch import create_scratch_directory
from splitaudit.config.options import TrainOptions
from splitaudit.models.loading import load_model, suppress_library_logging
from splitaudit.runtime.checkpoints import iterate_trained_weights, load_trained_weights
from splitaudit.runtime.client import Client
from splitaudit.runtime.defense_weights import save_defense_weights


@torch.no_grad()
def save_model(client: Client, tokenizer: Tokenizer, options: TrainOptions) -> None:
    """Write `options.out/model`, which is private, as a model has learned from the text.

    Files that the user added there stay. One that has the name of a new file moves to `earlier/N/model`.
    """
    with create_scratch_directory(options.out) as staging_directory:
        if client.latent:
            weights = {name: value.cpu() for name, value in iterate_trained_weights(client)}
            write_file(staging_directory / "latent.safetensors", save(weights))
        else:
            model = load_trained_weights(
                load_model(options.model, torch.device("cpu"), client.model.body.dtype), client
            )
            # peft warns that a GGUF base has no config.json.
            with suppress_library_logging(), warnings.catch_warnings(action="ignore"):
                model.save_pretrained(staging_directory)  # type: ignore[operator]
            tokenizer.save_pretrained(staging_directory)
            save_defense_weights(client.defenses, staging_directory)
        _replace_model_files(staging_directory, options.out)


def _replace_model_files(staging_directory: Path, run_directory: Path) -> None:
    model_directory = create_private_directory(run_directory / "model")
    names = [file.relative_to(staging_directory) for file in list_files(staging_directory)]
    previous_files = [file for path in model_directory.iterdir() for file in list_files(path)]
    for file in select_unmodified_outputs(run_directory, previous_files):
        file.unlink()
    if conflicts := [name for name in names if path_exists(model_directory / name)]:
        archive = create_archive_directory(run_directory) / "model"
        for name in conflicts:
            _move_file(model_directory / name, archive / name)
    for name in names:
        # The directory may be the user's, with a wider mode.
        (staging_directory / name).chmod(0o600)
        _move_file(staging_directory / name, model_directory / name)
    record_outputs(run_directory, [model_directory / name for name in names])


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)
