"""Real split training and generation. Their secrets come from the operating system, never from a seed."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.common.files import create_private_directory, write_file
from splitaudit.common.progress import show_spinner
from splitaudit.common.run_directory import lock_output_directory
from splitaudit.config.objects import DataConfig, SystemConfig
from splitaudit.config.options import GenerateOptions, TrainOptions
from splitaudit.config.registry import list_input_files
from splitaudit.corpus.documents import DatasetSplit, DatasetStatistics, Document
from splitaudit.corpus.partition import Partitioner, SampleSize, SequenceFormat
from splitaudit.corpus.reading import Text, read_texts
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.corpus.tokenization import tokenize_text
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.checkpoints import restore_checkpoint, save_checkpoint
from splitaudit.runtime.client import Client
from splitaudit.runtime.defense_weights import describe_untrained_defenses
from splitaudit.runtime.deployment import (
    check_defenses,
    check_length,
    compute_window_length,
    connect_client,
    record_ground_truth,
)
from splitaudit.runtime.export import save_model
from splitaudit.runtime.memory_plan import fit_to_memory
from splitaudit.runtime.replicas import ReplicaFlag
from splitaudit.runtime.training import compute_held_out_loss, compute_perplexity, run_training_steps

log = logging.getLogger("splitaudit")

HELD_OUT_FRACTION = 0.1
# These may change between a run and its resumption.
_OPTIONS_IGNORED_ON_RESUME = {
    "out",
    "data",
    "steps",
    "server",
    "keys",
    "replicas",
    "timeout",
    "device",
    "checkpoint_every",
    "preset",
}


class TrainingResult(BaseModel):
    """What `train.json` holds."""

    version: int = 1
    losses: list[float] = Field(repr=False)
    held_out_loss: float | None
    held_out_perplexity: float | None
    resumed_at: int
    documents: DatasetStatistics
    replica_flags: list[ReplicaFlag]
    model: Path


def train(options: TrainOptions) -> TrainingResult:
    """Train the split model, resuming from the latest checkpoint in `options.out`, and save it there."""
    system, tokenizer = _plan_run(options)
    split = draw_training_partition(system, DataConfig.from_options(options), tokenizer)
    identity = options.model_dump(mode="json", exclude=_OPTIONS_IGNORED_ON_RESUME)
    identity |= {"tune": system.tune, "dtype": system.dtype}
    identity["defense code"] = [
        hashlib.sha256(path.read_bytes()).hexdigest() for path in list_input_files(options.defense)
    ]
    with (
        connect_client(system, SecureGenerator()) as client,
        lock_output_directory(options.out, "train", identity, options.data, ["train.json", "private/checkpoint-*"]),
        record_ground_truth(client, system, options.out),
    ):
        max_length = max(len(sequence.tokens) for sequence in split.training)
        check_length(client, max_length, options.batch, "Give a smaller --length.", "Lower --batch.")
        private = create_private_directory(options.out / "private")
        # Other options must get other noise: the same draw at two sizes would cancel out.
        client.secret = _load_or_create_secret(private / "secret").derive(json.dumps(identity, sort_keys=True))
        losses = restore_checkpoint(private, client)
        resumed_at = len(losses)
        if resumed_at > options.steps:
            raise InputError(f"{options.out} is already at step {resumed_at}. Raise --steps, or change --out.")
        for loss in run_training_steps(client, split.training, system, resumed_at):
            losses.append(loss)
            if len(losses) % options.checkpoint_every == 0 or len(losses) == options.steps:
                save_checkpoint(private, client, losses)
        held_out = compute_held_out_loss(client, split.held_out)
        with show_spinner("Saving the model"):
            save_model(client, tokenizer, options)
        result = TrainingResult(
            losses=losses,
            held_out_loss=held_out,
            held_out_perplexity=compute_perplexity(held_out),
            resumed_at=resumed_at,
            documents=split.usage,
            replica_flags=[*client.servers.flags.values()],
            model=options.out / "model",
        )
        write_file(options.out / "train.json", result.model_dump_json(indent=2), 0o644)
    return result


def draw_training_partition(system: SystemConfig, data: DataConfig, tokenizer: Tokenizer) -> DatasetSplit:
    """Read the dataset, and return the sequences to train on and those held out."""
    texts = read_texts(*data.source)
    sequence_format = SequenceFormat(compute_window_length(system), data.length, data.short, skips_templates=False)
    scan = scan_corpus(texts, {})
    if DefensePipeline(system.defenses).get_stages("text"):
        # A shared system prompt may hold a secret, so it must pass through these defenses too.
        scan = replace(scan, shared_system_prompts=frozenset())
    partitioner = Partitioner(texts, tokenizer, scan, sequence_format, system.seed)
    training = SampleSize(max(1, (system.step_count or 0) * system.batch_size))
    return partitioner.draw_partition(SampleSize(data.document_count or 1), training, HELD_OUT_FRACTION)


def generate(options: GenerateOptions) -> list[str]:
    """Return the split model's greedy answer to each prompt."""
    system, tokenizer = _plan_run(options)
    tokenized = [tokenize_text(Text(prompt), tokenizer, for_inference=True) for prompt in options.prompt]
    prompts = [Document(prompt.token_ids, template=prompt.template_indices) for prompt in tokenized]
    if not all(options.prompt) or not all(prompt.tokens for prompt in prompts):
        raise InputError("A prompt is empty. Give some text to continue.")
    with (
        connect_client(system, SecureGenerator()) as client,
        record_ground_truth(client, system, options.out),
    ):
        _check_trained_defenses(client, options)
        batch = Batch.from_documents(prompts, client.device, side="left")
        remedies = "Shorten the prompt, or lower --answer-tokens.", "Give fewer prompts at once."
        check_length(client, batch.mask.shape[1] + options.answer_tokens - 1, len(prompts), *remedies)
        answers = client.generate(batch, options.answer_tokens)
    return [client.defenses.undo_text(tokenizer.decode(answer, skip_special_tokens=True)) for answer in answers]


def _plan_run(options: TrainOptions | GenerateOptions) -> tuple[SystemConfig, Tokenizer]:
    system = SystemConfig.from_options(options)
    check_defenses(system)
    tokenizer = load_tokenizer(system.model)
    system, notes = fit_to_memory(system, is_audit=False)
    for note in notes:
        log.warning(note)
    return system, tokenizer


def _check_trained_defenses(client: Client, options: GenerateOptions) -> None:
    """Warn of a trainable defense that was built from its spec. An object may have been trained by the caller."""
    is_built = any(isinstance(options.defense[index], str) for index in client.defenses.modules)
    if is_built and not client.has_defense_weights:
        log.warning(describe_untrained_defenses(client.defenses))


def _load_or_create_secret(path: Path) -> SecureGenerator:
    """The key is stored, so a step repeated after a crash sends the same noise. New noise could be averaged out."""
    if not path.exists():
        write_file(path, os.urandom(32))
    return SecureGenerator(path.read_bytes())
