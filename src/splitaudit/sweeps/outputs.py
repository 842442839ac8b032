"""Render a sweep as CSV tables, an HTML page and terminal text."""

import csv
import io

from rich.console import Console

from splitaudit.common.progress import escape_control_characters
from splitaudit.report.tables import TableData
from splitaudit.report.templates import render_template, wrap_in_iframe
from splitaudit.report.terminal import make_escaped_text, print_table
from splitaudit.sweeps.plots import render_cut_plot, render_frontier_plot
from splitaudit.sweeps.results import CellResult, Sweep

_CSV_METRICS = (
    "leak",
    "gate",
    "tokens_read",
    "documents_read",
    "held_out_loss",
    "all_local_loss",
    "added_loss",
    "server_share",
    "server_contribution",
    "bytes_a_token",
)
# (metric, heading, format spec) for the systems table.
_SYSTEM_COLUMNS = (
    ("leak", "leak", ".1f"),
    ("documents_read", "whole documents %", ".1f"),
    ("added_loss", "added nats", "+.3f"),
    ("server_share", "server's share %", ".0f"),
    ("server_contribution", "server's help, nats", "+.3f"),
)


class DisplayableSweep(Sweep):
    """A sweep with a short `repr` and an HTML representation for notebooks."""

    def __repr__(self) -> str:
        return f"<splitaudit sweep of {len(self.cells)} cells: {self.summary}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return wrap_in_iframe(render_sweep_page(self))


def render_csv_files(sweep: Sweep) -> dict[str, str]:
    """Return the content of each CSV file, by name."""
    cells_by_file = {"results.csv": sweep.cells, "confirmation.csv": sweep.confirmations}
    return {name: _render_csv(cells) for name, cells in cells_by_file.items() if cells}


def render_sweep_page(sweep: Sweep) -> str:
    return render_template(
        "sweep.html.j2",
        sweep=sweep,
        systems_table=_build_systems_table(sweep),
        cut_plot=render_cut_plot(sweep),
        frontier_plot=render_frontier_plot(sweep),
    )


def print_sweep(sweep: Sweep, console: Console, is_reproduction: bool) -> None:
    """Print the tables, the notes and the summary.

    Args:
        is_reproduction: Omit the systems table, and the summary unless a cell failed to run. The page has both.
    """
    if not is_reproduction:
        print_table(_build_systems_table(sweep), console)
    for table in sweep.tables:
        print_table(table, console)
    console.print()
    for note in sweep.notes:
        console.print(make_escaped_text(note, "dim"))
    if not is_reproduction or any(cell.error for cell in sweep.cells):
        console.print(make_escaped_text(sweep.summary, "bold"))


def _build_systems_table(sweep: Sweep) -> TableData:
    axes = list(dict.fromkeys(axis for system in sweep.systems for axis in system.labels))
    header = ["", *axes, "verdict"]
    rows = [
        [str(number), *(system.labels.get(axis, "") for axis in axes), system.standing]
        for number, system in enumerate(sweep.systems, 1)
    ]
    for metric, heading, format_spec in _SYSTEM_COLUMNS:
        if any(metric in system.figures for system in sweep.systems):
            header.append(heading)
            for row, system in zip(rows, sweep.systems, strict=True):
                row.append(format(system.figures[metric], format_spec) if metric in system.figures else "")
    return TableData("Each configuration: its worst leak, and mean cost", header, rows)


def _render_csv(cells: list[CellResult]) -> str:
    rows = [_build_csv_row(cell) for cell in cells]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_csv_formula, rows[0]))
    writer.writerows(map(_escape_csv_formula, row.values()) for row in rows)
    return buffer.getvalue()


def _build_csv_row(cell: CellResult) -> dict[str, object]:
    return {
        "cut": cell.cut,
        **cell.labels,
        "seed": cell.seed,
        "status": "failed" if cell.error else "done",
        "verdict": cell.verdict,
        "standing": cell.standing,
        **{name: round(cell.figures[name], 4) if name in cell.figures else None for name in _CSV_METRICS},
        "findings": " ".join(cell.findings),
        "error": cell.error,
        "folder": f"cells/{cell.id}",
    }


def _escape_csv_formula(value: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula, and escape control characters."""
    if not isinstance(value, str):
        return value
    prefix = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return prefix + escape_control_characters(value)
