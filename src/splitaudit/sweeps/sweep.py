"""Run a sweep: audit the unfinished cells, confirm the best system, and write the results."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from splitaudit.audit.plan import load_texts
from splitaudit.common.errors import InputError, collect_input_errors
from splitaudit.common.run_directory import lock_output_directory
from splitaudit.common.scratch import create_scratch_directory
from splitaudit.config.objects import DataConfig
from splitaudit.report.tables import TableData
from splitaudit.simulation.cache import AuditCache
from splitaudit.sweeps.cell import CellOutput, Task, TextsBySource, run_cell
from splitaudit.sweeps.cluster import Runner, open_ray_runner
from splitaudit.sweeps.comparison import build_comparison_tables
from splitaudit.sweeps.design import Cell, Study
from splitaudit.sweeps.error_hints import explain_flags, explain_flags_in_errors
from splitaudit.sweeps.estimates import estimate_cell_seconds, format_duration
from splitaudit.sweeps.identity import LEGACY_LENGTH
from splitaudit.sweeps.outputs import DisplayableSweep
from splitaudit.sweeps.placement import build_placement_tables
from splitaudit.sweeps.results import CellResult, System
from splitaudit.sweeps.selection import aggregate_systems, iter_confirmation_cells, select_candidates
from splitaudit.sweeps.storage import RESULTS_FILE, SweepStore
from splitaudit.sweeps.summary import describe_caveats, describe_truncation, summarize_sweep
from splitaudit.sweeps.tasks import TaskFactory, group_by_training_run

log = logging.getLogger("splitaudit.sweep")

MAX_REPORTED_ERRORS = 5


class Sweeper:
    """Runs a study. The constructor validates the data and the models, before anything is written or trained."""

    def __init__(self, study: Study, output_directory: Path, ray_address: str | None) -> None:
        self.study = study
        self.store = SweepStore(output_directory)
        self.ray_address = ray_address
        self.task_factory = TaskFactory()
        self._exit_stack = ExitStack()
        # Bad input must leave nothing on disk, so the scratch directory is assigned later.
        self.cache = AuditCache()
        cell_options = [cell.options for cell in study.cells]
        with explain_flags_in_errors(study.path):
            with collect_input_errors() as check:
                sources = {data.source: data for data in map(DataConfig.from_options, cell_options) if data.path}
                self.texts: TextsBySource = {
                    source: check(partial(load_texts, data, self.cache)) for source, data in sources.items()
                }
                models = {options.model for options in cell_options if options.model}
                self.weight_counts = [check(partial(self.task_factory.count_weights, model)) for model in models]
            self.is_legacy = self._has_legacy_cells()
            self.tasks = self.create_tasks(study.cells)
        self.store.check_ownership()

    def run(self) -> DisplayableSweep:
        """Run or resume the sweep, and write its results.

        Raises:
            InputError: If the output directory is locked or contains another sweep, or every cell failed to run.
        """
        with lock_output_directory(self.store.directory, "sweep", {}, None, []), self._exit_stack:
            self.prepare_tasks()
            self._check_stored_cells()
            self.store.remove_rendered_files()
            cells = self._run_tasks(self.tasks, "The sweep")
            recommended_id, confirmations = self._confirm_best_system(aggregate_systems(cells))
            systems = aggregate_systems(cells + confirmations)
            recommended = next((system for system in systems if system.id == recommended_id), None)
            published = self.study.published
            result = DisplayableSweep(
                title=published.title if published else "Sweep",
                summary=self.summarize(cells, systems, recommended, confirmations),
                recommended=recommended,
                systems=systems,
                cells=cells,
                confirmations=confirmations,
                tables=self.build_tables(cells),
                notes=list(self._iter_notes(cells + confirmations)),
                utility_limit=min(task.options.utility_limit for task in self.tasks),
            )
            self.store.write_results(result)
        if all(cell.error for cell in cells):
            errors = [*dict.fromkeys(str(cell.error) for cell in cells)]
            raise InputError("Every cell failed to run.", *errors[:MAX_REPORTED_ERRORS])
        return result

    def prepare_tasks(self) -> None:
        """Runs once the output directory is locked. A study whose cells depend on measurements sets `tasks` here."""

    def build_tables(self, cells: list[CellResult]) -> list[TableData]:
        published = self.study.published
        return [*(build_comparison_tables(published, cells) if published else ()), *build_placement_tables(cells)]

    def summarize(
        self,
        cells: list[CellResult],
        systems: list[System],
        recommended: System | None,
        confirmations: list[CellResult],
    ) -> str:
        return summarize_sweep(systems, recommended, confirmations)

    def create_tasks(self, cells: list[Cell]) -> list[Task]:
        return [self.task_factory.create_task(cell, self.is_legacy) for cell in cells]

    def open_scratch_directory(self) -> None:
        """Let `cache` write to disk, until `run` ends."""
        if not self.cache.scratch_directory.is_dir():
            self.cache.scratch_directory = self._exit_stack.enter_context(
                create_scratch_directory(self.store.directory)
            )

    def _has_legacy_cells(self) -> bool:
        """Whether the output directory holds a system of this study that was stored with the default length of 32."""
        stored_systems = {cell.system for cell in self.store.read_finished_cells()}
        return bool(stored_systems) and any(
            self.task_factory.create_task(cell, is_legacy=True).result.system in stored_systems
            for cell in self.study.cells
        )

    def _iter_notes(self, cells: list[CellResult]) -> Iterator[str]:
        published = self.study.published
        yield from published.notes if published else describe_caveats([task.options for task in self.tasks])
        yield from describe_truncation(cells)
        if self.is_legacy and any(cell.options.data and not cell.options.length for cell in self.study.cells):
            yield (
                f"This sweep was stored with a default length of {LEGACY_LENGTH} tokens, and resumes with it. "
                "To use documents whole, choose another --out."
            )

    def _confirm_best_system(self, systems: list[System]) -> tuple[str | None, list[CellResult]]:
        """Audit the candidates on held-out seeds, the cheapest first, until one passes.

        A reproduction recommends no system, and a capture has no other seed, so neither is confirmed.

        Returns:
            The id of the system that passed, if any, and the results of all confirmation cells.
        """
        if self.study.published:
            return None, []
        results = [*self._find_earlier_failures()]
        for system in select_candidates(systems):
            cells = [Cell(task.result.labels, task.options) for task in self.tasks if task.result.system == system.id]
            if cells[0].options.capture or any(cell.system == system.id for cell in results):
                continue
            first_seed = 1 + max(task.options.seed for task in self.tasks)
            confirmation_cells = list(iter_confirmation_cells(cells, first_seed))
            tasks = {task.result.id: task for task in self.create_tasks(confirmation_cells)}
            confirmations = self._run_tasks([*tasks.values()], f"Confirming ({system.name})")
            results += confirmations
            if all(cell.verdict == "pass" for cell in confirmations):
                return system.id, results
        return None, results

    def _find_earlier_failures(self) -> Iterator[CellResult]:
        """Yield the stored `fail` results of the grid's systems whose cells are not in the grid. They still count."""
        system_labels = {task.result.system: task.result.labels for task in self.tasks}
        grid_ids = {task.result.id for task in self.tasks}
        for cell in self.store.read_finished_cells():
            if cell.id not in grid_ids and cell.verdict == "fail" and cell.system in system_labels:
                yield cell.model_copy(update={"labels": system_labels[cell.system]})

    def _run_tasks(self, tasks: list[Task], title: str) -> list[CellResult]:
        """Run the unfinished `tasks`, and return the results of all in their order."""
        stored_cells = filter(None, (self.store.read_finished_cell(task.result.id) for task in tasks))
        # A cell can fail on one attack while another crashes. It then lacks that attack's figures.
        results = {cell.id: cell for cell in stored_cells if "attack-failed" not in cell.findings}
        pending_tasks = {task.result.id: task for task in tasks if task.result.id not in results}
        log.info(f"{title}: {_describe_grid(tasks)}")
        if pending_tasks:
            results |= self._run_pending_tasks(list(pending_tasks.values()), len(results))
        else:
            log.info("All are finished.")
        return [results[task.result.id].model_copy(update={"labels": task.result.labels}) for task in tasks]

    def _run_pending_tasks(self, tasks: list[Task], finished_count: int) -> dict[str, CellResult]:
        """Run and store each cell, logging the progress. Return the results by cell id."""
        task_groups = group_by_training_run(tasks)
        estimates = estimate_cell_seconds(
            task_groups, self.texts, self.task_factory.count_weights, bool(self.ray_address)
        )
        log.info(
            f"Finished: {finished_count:,}. To run: {len(tasks):,}, on {len(task_groups):,} trained systems, in "
            f"roughly {format_duration(sum(estimates.values()))} on this machine."
        )
        runner, slot_count = self._runner
        results = {}
        elapsed_seconds = 0.0
        estimated_seconds = 0.0
        for output in map(self._explain_error, runner(task_groups)):
            self.store.write_cell(output)
            result = output.result
            results[result.id] = result
            estimate = estimates.pop(result.id)
            if not result.error:
                elapsed_seconds += result.seconds
                estimated_seconds += estimate
            message = f"{finished_count + len(results)}/{finished_count + len(tasks)} {_describe_cell(result)}"
            if estimates:
                correction_factor = elapsed_seconds / estimated_seconds if estimated_seconds else 1
                remaining_seconds = sum(estimates.values()) * correction_factor / slot_count
                message += f" About {format_duration(remaining_seconds)} left."
            log.info(message)
        return results

    def _explain_error(self, output: CellOutput) -> CellOutput:
        if not output.result.error:
            return output
        error = explain_flags(output.result.error, self.study.path)
        return replace(output, result=output.result.model_copy(update={"error": error}))

    @cached_property
    def _runner(self) -> tuple[Runner, int]:
        """The runner and its number of concurrent cells. It starts on first use, so a finished sweep needs no Ray."""
        self.open_scratch_directory()
        if not self.ray_address:
            return partial(_run_locally, self.cache), 1
        max_weight_count = max((counts.total for counts in self.weight_counts), default=0)
        ray_runner = open_ray_runner(self.ray_address, self.texts, max_weight_count, self.cache.scratch_directory)
        runner, slot_count = self._exit_stack.enter_context(ray_runner)
        log.info(f"Ray runs {slot_count} cells at once.")
        return runner, slot_count

    def _check_stored_cells(self) -> None:
        """Raise InputError if the grid lacks a finished cell. It may add cells, and change those that failed to run."""
        stored_sweep = self.store.read_results()
        finished_ids = {cell.id for cell in stored_sweep.cells if not cell.error} if stored_sweep else set()
        if missing_ids := finished_ids - {task.result.id for task in self.tasks}:
            raise InputError(
                f"{self.store.directory} holds a sweep with {len(missing_ids)} cells that this one lacks, or that had "
                f"other options or files. Choose another --out, or delete its {RESULTS_FILE}, results.html, "
                "results.csv and any confirmation.csv to keep only the cells that are the same."
            )


def _run_locally(cache: AuditCache, task_groups: list[list[Task]]) -> Iterator[CellOutput]:
    return (run_cell(task, cache, task is not group[-1]) for group in task_groups for task in group)


def _describe_grid(tasks: list[Task]) -> str:
    counts = {axis: len({task.result.labels[axis] for task in tasks}) for axis in tasks[0].result.labels}
    counts["seed"] = len({task.result.seed for task in tasks})
    return f"{len(tasks):,} cells ({' x '.join(f'{count} {axis}' for axis, count in counts.items())})."


def _describe_cell(result: CellResult) -> str:
    labels = ", ".join([*(f"{axis} {label}" for axis, label in result.labels.items()), f"seed {result.seed}"])
    if result.error:
        return f"{labels}: FAILED TO RUN. {result.error}"
    leak = f", a leak of {result.figures['leak']:.1f} points" if "leak" in result.figures else ""
    return f"{labels}: {result.standing}{leak}."
