"""The tables and the summary of the catalog of defenses."""

from math import inf

from splitaudit.report.tables import TableData
from splitaudit.sweeps.results import CellResult

NOTES = [
    "Recovery is in percent, from the activations. The blind attack is `ridge-beam`, which ignores the defense. At the "
    "small scale it has 8 candidates and no beam. "
    "Ours is `standard`, with the public weights, the defense's settings and any trained parameters.",
    "A strongest setting was searched on the same documents. A secret key changes only the view, and is not priced.",
    "A setting was published for another model and task, and a trained defense gets far fewer steps than in its paper.",
]
# (metric, heading, format spec)
_COLUMNS = (
    ("forward/ridge-beam/tokens", "blind: tokens", ".1f"),
    ("forward/standard/tokens", "ours: tokens", ".1f"),
    ("forward/standard/documents", "documents", ".0f"),
    ("forward/standard/names", "names", ".0f"),
    ("forward/standard/numbers", "numbers", ".0f"),
    ("added_loss", "added nats", "+.2f"),
    ("server_contribution", "server's help", "+.2f"),
    ("bytes_a_token", "bytes a token", ",.0f"),
)
_TERMINAL_HEADINGS = ("setting", "blind: tokens", "ours: tokens", "added nats")


def build_leaderboards(cells: list[CellResult], claims: dict[str, str]) -> list[TableData]:
    """Return two tables for each model: the cells that hold the utility gate and the others, the least read first."""
    header = ["defense", "setting", "claim", *(heading for _, heading, _ in _COLUMNS)]
    tables = []
    for model in dict.fromkeys(cell.labels["model"] for cell in cells):
        ranked = sorted((cell for cell in cells if cell.labels["model"] == model), key=_get_token_rate)
        for holds_gate, title in ((True, "within the utility gate"), (False, "beyond the utility gate, or not run")):
            rows = [_build_row(cell, claims) for cell in ranked if _holds_utility_gate(cell) == holds_gate]
            tables += [TableData(f"{model}: {title}", header, rows, _TERMINAL_HEADINGS)] if rows else []
    return tables


def summarize_leaderboards(cells: list[CellResult]) -> str:
    usable = [cell for cell in cells if _holds_utility_gate(cell)]
    summary = f"{len(usable)} of {len(cells)} settings hold the utility gate."
    if usable:
        best = min(usable, key=_get_token_rate)
        summary += (
            f" The server reads at least {_get_token_rate(best):.1f}% of the tokens under each of those, and the least "
            f"under {best.labels['setting']} on {best.labels['model']}."
        )
    error_count = sum(bool(cell.error) for cell in cells)
    return summary + f" {error_count} failed to run, so nothing is known of them." * bool(error_count)


def _build_row(cell: CellResult, claims: dict[str, str]) -> list[str]:
    name, kind = cell.labels["defense"], cell.labels["kind"]
    # Without this metric no defense really ran, so the costs are those of the undefended system.
    is_priced = "server_contribution" in cell.figures
    figures = {metric: value for metric, value in cell.figures.items() if is_priced or metric.startswith("forward/")}
    values = [format(figures[metric], spec) if metric in figures else "" for metric, _, spec in _COLUMNS]
    claim = claims[name] if kind == "published" else ""
    return [f"{name} ({kind})", cell.labels["setting"], "failed to run" if cell.error else claim, *values]


def _holds_utility_gate(cell: CellResult) -> bool:
    return not cell.error and "utility-gate" not in cell.findings


def _get_token_rate(cell: CellResult) -> float:
    return cell.figures.get("forward/standard/tokens", inf)
