"""Aggregate cells into systems, and select the systems to confirm."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from statistics import fmean

from splitaudit.sweeps.design import Cell
from splitaudit.sweeps.results import CellResult, CellStatus, System

CONFIRMATION_SEED_COUNT = 2
# Each additional candidate raises the probability that a leaking system passes by chance.
MAX_CANDIDATE_COUNT = 3
# In nats. A server that reduces the loss by less counts as idle.
MIN_SERVER_CONTRIBUTION = 0.01
# A system takes the first of these that any of its cells has. A full audit's `pass` overrides a partial one's `holds`.
_STATUS_PRECEDENCE: tuple[CellStatus, ...] = ("fail", "error", "inconclusive", "pass", "holds")
_WORST_CASE_METRICS = ("leak", "tokens_read", "documents_read", "other_text_read")
_AVERAGED_METRICS = ("held_out_loss", "added_loss", "server_share", "server_contribution")


def aggregate_systems(cells: list[CellResult]) -> list[System]:
    """Combine the cells of each system, as its privacy is that under the strongest attack in the grid."""
    cells_by_system: dict[str, list[CellResult]] = defaultdict(list)
    for cell in cells:
        cells_by_system[cell.system].append(cell)
    return [_aggregate_cells(system_id, system_cells) for system_id, system_cells in cells_by_system.items()]


def select_candidates(systems: list[System]) -> list[System]:
    """Return up to `MAX_CANDIDATE_COUNT` systems with the status `pass` or `holds`, the cheapest first.

    The order is by added loss, rounded to 0.01 nats, and then by descending server share. Idle servers come last.
    """

    def get_sort_key(system: System) -> tuple[bool, float, float]:
        metrics = system.figures
        return has_idle_server(system), round(metrics.get("added_loss", inf), 2), -metrics.get("server_share", 0)

    candidates = [system for system in systems if system.standing in ("pass", "holds")]
    return sorted(candidates, key=get_sort_key)[:MAX_CANDIDATE_COUNT]


def iter_confirmation_cells(cells: list[Cell], first_seed: int) -> Iterator[Cell]:
    """Yield each cell as a full audit that includes the `standard` attack, once for each confirmation seed.

    Args:
        cells: The cells of one system. They must not audit a capture, which has no other seed.
        first_seed: A seed above all of those that were used to select the system.
    """
    for cell in cells:
        attacks = list(dict.fromkeys([*cell.options.attack, "standard"]))
        for seed in range(first_seed, first_seed + CONFIRMATION_SEED_COUNT):
            yield Cell(cell.labels, cell.options.replace_values(only=[], attack=attacks, seed=seed))


def has_idle_server(system: System) -> bool:
    return system.figures.get("server_contribution", MIN_SERVER_CONTRIBUTION) < MIN_SERVER_CONTRIBUTION


def _aggregate_cells(system_id: str, cells: list[CellResult]) -> System:
    labels = {axis: " / ".join(dict.fromkeys(cell.labels[axis] for cell in cells)) for axis in cells[0].labels}
    status = min((cell.standing for cell in cells), key=_STATUS_PRECEDENCE.index)
    metrics = {}
    if status != "error":
        for name in (*_WORST_CASE_METRICS, *_AVERAGED_METRICS):
            if values := [cell.figures[name] for cell in cells if name in cell.figures]:
                metrics[name] = max(values) if name in _WORST_CASE_METRICS else fmean(values)
    return System(id=system_id, labels=labels, standing=status, figures=metrics)
