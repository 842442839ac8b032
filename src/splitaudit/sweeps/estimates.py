"""Estimate the running time of a sweep's cells."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

import torch

from splitaudit.common.wire import ALWAYS_MEASURED
from splitaudit.config.objects import DataConfig
from splitaudit.config.options import AuditOptions
from splitaudit.config.registry import get_spec_name
from splitaudit.corpus.reading import Text
from splitaudit.models.devices import choose_device
from splitaudit.sweeps.cell import Task, TextsBySource
from splitaudit.sweeps.tasks import WeightCounts, is_latent_system

# Costs are in forward passes of one token through the whole model, as measured with GPT-2 on a CPU.
OPTIMIZER_STEP_COST = 80
# The cost of attacking one token: by channel, unless the attack is listed.
TOKEN_COST_BY_CHANNEL = {"forward": 2.0, "gradient": 4.0, "joint": 0.5}
TOKEN_COST_BY_ATTACK = {"ridge-beam": 12, "sipit": 400, "bisr": 800}
OTHER_CHANNELS_COST = 25_000
LATENT_COST_FACTOR = 0.4
CELL_OVERHEAD_SECONDS = 3
# The mean length of untruncated documents is estimated from a sample, without tokenizing it.
CHARACTERS_PER_TOKEN = 4
LENGTH_SAMPLE_SIZE = 256


def estimate_cell_seconds(
    task_groups: list[list[Task]], texts: TextsBySource, count_weights: Callable[[str], WeightCounts], is_remote: bool
) -> dict[str, float]:
    """Return the estimated running time on this machine, by cell id.

    Args:
        task_groups: Tasks by training run. Only the first of each group trains.
        count_weights: Returns the weight counts for a model name.
        is_remote: Ignore the option `device`, as this machine may lack a device that the cluster has.
    """
    mean_lengths = {source: _estimate_mean_length(documents) for source, documents in texts.items()}
    estimates = {}
    for group in task_groups:
        for task in group:
            options = task.options
            seconds = float(CELL_OVERHEAD_SECONDS)
            if not options.capture and options.model and options.data:
                length = options.length or mean_lengths[DataConfig.from_options(options).source]
                cost = _estimate_cost(options, length, runs_system=task is group[0])
                operation_count = 2 * count_weights(options.model).total * cost
                seconds += operation_count / _measure_flops("auto" if is_remote else options.device)
            estimates[task.result.id] = seconds
    return estimates


def format_duration(seconds: float) -> str:
    for limit, unit_seconds, unit_name in ((90, 1, "seconds"), (5400, 60, "minutes"), (172_800, 3600, "hours")):
        if seconds < limit:
            return f"{max(2, round(seconds / unit_seconds))} {unit_name}"
    return f"{seconds / 86400:,.0f} days"


def _estimate_mean_length(texts: Sequence[Text]) -> float:
    sample = (texts[index] for index in range(0, len(texts), len(texts) // LENGTH_SAMPLE_SIZE + 1))
    return fmean(sum(map(len, text.iter_parts())) for text in sample) / CHARACTERS_PER_TOKEN


def _estimate_cost(options: AuditOptions, length: float, runs_system: bool) -> float:
    """Return a cell's cost in single-token forward passes, for documents of `length` tokens."""
    is_latent = is_latent_system(options)
    step_count = (options.steps or 0) if options.mode == "training" else 0
    training_token_count = step_count * options.batch * length
    held_out_token_count = (options.documents or 0) * length

    system_cost = 0.0
    if runs_system:
        system_cost = 3 * (training_token_count + held_out_token_count)
        if not is_latent:
            system_cost += OPTIMIZER_STEP_COST * step_count
        if options.defense:
            # The undefended baseline runs too, and the one without a server.
            system_cost *= 2.5

    attack_names = [get_spec_name(spec) for spec in options.attack if "candidates=1," not in spec + ","]
    channels = [channel for channel in options.only or ALWAYS_MEASURED if channel in TOKEN_COST_BY_CHANNEL]
    token_cost = sum(
        TOKEN_COST_BY_ATTACK.get(name, TOKEN_COST_BY_CHANNEL[channel]) for name in attack_names for channel in channels
    )
    attacked_token_count = held_out_token_count if options.only else held_out_token_count + training_token_count
    cost = system_cost + token_cost * attacked_token_count
    if is_latent:
        cost *= LATENT_COST_FACTOR
    return cost if options.only else cost + OTHER_CHANNELS_COST


@cache
def _measure_flops(device: str) -> float:
    """Return the floating-point operations per second of the fastest of three matrix products."""
    matrix = torch.ones(1024, 1024, device=choose_device(device))
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * len(matrix) ** 3 / min(durations)
