"""The summary and the notes of a sweep."""

from collections import defaultdict
from collections.abc import Iterator

from splitaudit.config.options import AuditOptions
from splitaudit.corpus.documents import DatasetStatistics
from splitaudit.sweeps.results import CellResult, CellStatus, System
from splitaudit.sweeps.selection import has_idle_server


def summarize_sweep(systems: list[System], recommended: System | None, confirmations: list[CellResult]) -> str:
    """Describe the recommended system, or the reasons why there is none."""

    def describe_count(predicate: str, *statuses: CellStatus) -> str:
        count = sum(system.standing in statuses for system in systems)
        return f" {count} of {len(systems)} {predicate}." if count else ""

    errors = describe_count("have a cell that failed to run, so nothing is known of them", "error")
    if recommended:
        seeds = sorted({cell.seed for cell in confirmations if cell.system == recommended.id})
        return (
            f"The cheapest configuration that passes is {recommended.name}. It passed again on the held-out seeds "
            f"{' and '.join(map(str, seeds))}.{_describe_utility(recommended)}{_describe_other_text(recommended)}"
            f"{errors}"
        )
    undecided = describe_count("held, but were not confirmed on held-out seeds", "pass", "holds")
    undecided += describe_count("are inconclusive: their reports say what would settle them", "inconclusive")
    undecided += errors
    summary = "No configuration is shown to pass." if undecided else "No configuration passes."
    if refuted_count := len({cell.system for cell in confirmations if cell.verdict == "fail"}):
        summary += f" {refuted_count} held in the grid, but failed a whole audit on other seeds."
    return summary + undecided


def describe_caveats(cell_options: list[AuditOptions]) -> Iterator[str]:
    """Yield a note for each option that makes the cells' verdicts weaker than a default audit's."""
    if all(options.only for options in cell_options):
        channels = ", ".join(dict.fromkeys(channel for options in cell_options for channel in options.only))
        yield f"The grid's cells are quick looks, which can fail and never pass. They measure: {channels}."
    if any(options.policy == "secrets" for options in cell_options):
        yield "Under the policy `secrets`, a pass covers only the declared secrets. The server may read the other text."
    if waived_channels := dict.fromkeys(channel for options in cell_options for channel in options.waive):
        yield f"Waived: {', '.join(waived_channels)}."
    for name in ("limit", "rare_limit", "utility_limit"):
        max_limit = max(getattr(options, name) for options in cell_options)
        if max_limit > AuditOptions.model_fields[name].default:
            yield f"The {name} is raised to {max_limit:g}."


def describe_truncation(cells: list[CellResult]) -> Iterator[str]:
    """Yield a note for each `length` that truncated documents."""
    statistics_by_length: dict[int | None, list[DatasetStatistics]] = defaultdict(list)
    for cell in cells:
        if cell.usage and cell.usage.cut_short:
            statistics_by_length[cell.usage.length].append(cell.usage)
    for length, cell_statistics in statistics_by_length.items():
        max_truncated_count = max(statistics.cut_short for statistics in cell_statistics)
        yield (
            f"Documents were truncated to {length} tokens (`length`) in {len(cell_statistics):,} of {len(cells):,} "
            f"cells, up to {max_truncated_count:,} in one cell. Their remaining text was not audited."
        )


def _describe_other_text(system: System) -> str:
    rate = system.figures.get("other_text_read")
    return "" if rate is None else f" The server reads {rate:.1f}% of the text outside the declared secrets."


def _describe_utility(system: System) -> str:
    metrics = system.figures
    if "added_loss" not in metrics:
        return ""
    prefix = f" It adds {metrics['added_loss']:+.3f} nats to"
    # Only the latent system's server holds none of the model.
    is_latent = not metrics["server_share"]
    if not is_latent and not has_idle_server(system):
        return f"{prefix} the all-local run, and the server does {metrics['server_share']:.0f}% of the work."
    if has_idle_server(system):
        effect = "do not measurably help: train locally instead"
    else:
        effect = f"lower the loss by {metrics['server_contribution']:.3f} nats"
    return f"{prefix} the {'frozen model' if is_latent else 'all-local run'}, and the server's responses {effect}."
