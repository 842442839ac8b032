"""Create the task of each cell, and group the tasks that share a training run."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from splitaudit.common.wire import Cut
from splitaudit.config.objects import DataConfig, SystemConfig
from splitaudit.config.options import AuditOptions
from splitaudit.config.registry import get_spec_name
from splitaudit.models.loading import load_meta_model
from splitaudit.models.parts import find_blocks
from splitaudit.sweeps.cell import Task
from splitaudit.sweeps.design import Cell
from splitaudit.sweeps.identity import LEGACY_LENGTH, CellHasher
from splitaudit.sweeps.results import CellResult


@dataclass(frozen=True)
class WeightCounts:
    """The number of weights that multiply a token, in each block and in the output head."""

    blocks: list[int]
    head: int

    @property
    def total(self) -> int:
        return sum(self.blocks) + self.head


class TaskFactory:
    """Creates tasks, reading each model and each input file once."""

    def __init__(self) -> None:
        self.count_weights = cache(_count_weights)
        self._hasher = CellHasher()

    def create_task(self, cell: Cell, is_legacy: bool) -> Task:
        """Compute the cell's ids and its server share.

        Args:
            is_legacy: The cell belongs to a sweep that was stored with `LEGACY_LENGTH` as its default.
        """
        options = cell.options
        if is_legacy and options.data and options.length is None:
            options = options.replace_values(length=LEGACY_LENGTH)
        ids = self._hasher.compute_ids(options, is_legacy)
        result = CellResult(id=ids.cell, system=ids.system, labels=cell.labels, seed=options.seed, cut=options.cut)
        if options.model and options.cut:
            weight_counts = self.count_weights(options.model)
            cut = Cut.parse(options.cut)
            server_weight_count = 0 if is_latent_system(options) else sum(weight_counts.blocks[cut.start : cut.stop])
            result.figures["server_share"] = 100 * server_weight_count / weight_counts.total
        return Task(options, result)


def group_by_training_run(tasks: list[Task]) -> list[list[Task]]:
    """Group the tasks that share a training run. Groups with the same model and cut are adjacent, for cache reuse."""
    groups: dict[tuple, list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (str(task.options.model), str(task.options.cut), task.result.system)):
        data = DataConfig.from_options(task.options)
        data_key = (data.path, data.column, data.length, data.short, data.property_column)
        groups[SystemConfig.from_options(task.options).cache_key, data_key, bool(task.options.only)].append(task)
    return [sorted(group, key=lambda task: str(task.options.attacker_model)) for group in groups.values()]


def is_latent_system(options: AuditOptions) -> bool:
    return bool(options.defense) and get_spec_name(str(options.defense[0])) == "latent"


def _count_weights(model_name: str) -> WeightCounts:
    model = load_meta_model(model_name)
    block_counts = [sum(parameter.numel() for parameter in block.parameters()) for block in find_blocks(model)]
    return WeightCounts(block_counts, model.get_output_embeddings().weight.numel())
