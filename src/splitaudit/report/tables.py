"""The plain-text content that the terminal and the HTML page share."""

from dataclasses import dataclass

from splitaudit.common.wire import ALWAYS_MEASURED, Cut
from splitaudit.results.schema import Cost, Finding, Report
from splitaudit.results.scores import Rate, ReconstructionResult
from splitaudit.scoring.summary import CHANNEL_DESCRIPTIONS, format_percent
from splitaudit.stats.effects import Interval

_METRIC_LABELS = {
    "tokens": "tokens",
    "rare_tokens": "rare tokens",
    "documents": "whole documents",
    "other_tokens": "other tokens",
}


@dataclass(frozen=True)
class TableData:
    title: str
    header: list[str]
    rows: list[list[str]]
    # The headings of the columns that fit a terminal. If it is empty, all do.
    terminal_headings: tuple[str, ...] = ()


def describe_setup(report: Report) -> str:
    setup = report.setup
    blocks = "a cut that is not named"
    if setup.cut:
        cut = Cut.parse(setup.cut)
        blocks = f"blocks {cut.start} to {cut.stop - 1 if cut.stop else 'the last'} on the server"
    runtime = "" if setup.runtime == "torch" else f" in {setup.runtime}"
    description = (
        f"Split {setup.mode} of {setup.model or 'a model that is not named'}{runtime}, with {blocks}. "
        f"Defenses: {'; '.join(setup.defenses) or 'none'}. The attacker holds {setup.attacker}."
    )
    description = " ".join([description, *setup.workers])
    if len(setup.workers) > 1:
        description += " The workers are audited together. --cut audits the blocks of one."
    return description


def describe_controls(report: Report) -> str | None:
    """Return None if no control ran."""
    controls = [control for result in report.channels.values() for control in result.controls]
    if not controls:
        return None
    return (
        f"Controls: {sum(control.behaved for control in controls)} of {len(controls)} behaved. "
        "Each attack must find a planted leak, and nothing where views and truths are mismatched."
    )


def get_metric_label(metric: str) -> str:
    return _METRIC_LABELS.get(metric, metric)


def group_reconstructions(report: Report) -> dict[str, dict[str, ReconstructionResult]]:
    """Return the reconstructions that used no known plaintext, by table title and then by channel description."""
    groups: dict[str, dict[str, ReconstructionResult]] = {}
    for channel in ALWAYS_MEASURED:
        for reconstruction in report.channels[channel].readings:
            if not reconstruction.known_plaintext and (reconstruction.knows_defenses or reconstruction.leaks):
                title = f"Read from {reconstruction.traffic} traffic"
                if reconstruction.label != "standard":
                    title += f" by {reconstruction.label}"
                groups.setdefault(title, {})[CHANNEL_DESCRIPTIONS[channel]] = reconstruction
    return groups


def group_findings_by_remedy(report: Report) -> dict[str, list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for finding in report.findings:
        groups.setdefault(finding.remedy, []).append(finding)
    return groups


def build_recovery_tables(report: Report) -> list[TableData]:
    return [_build_recovery_table(title, group) for title, group in group_reconstructions(report).items()]


def build_detail_tables(report: Report, include_distinguishers: bool) -> list[TableData]:
    """Return the non-empty tables of the bound, gradient gains, probes, distinguishers and pooled seeds."""
    tables = [_build_bound_table(report), _build_gradient_gain_table(report), _build_probe_table(report)]
    if include_distinguishers:
        tables.append(_build_distinguisher_table(report))
    tables.append(_build_pooled_table(report))
    return [table for table in tables if table.rows]


def build_utility_table(report: Report) -> TableData | None:
    """Return None if the audit did not compare a defended run with an undefended one."""
    if not (utility := report.price):
        return None
    labels = ["held-out loss (nats)", "perplexity", "bytes a token", "seconds a step"]
    columns = (labels, _format_cost(utility.undefended), _format_cost(utility.defended))
    rows = [list(row) for row in zip(*columns, strict=True)]
    if utility.server_contribution is not None:
        rows.append(["loss without the server", "", f"{utility.zero_response_loss:.3f}"])
        rows.append(["the server's contribution (nats)", "", f"{utility.server_contribution:+.3f}"])
    added_loss = "" if utility.added_loss is None else f"{utility.added_loss:+.3f} nats of "
    title = f"Its price: {added_loss}held-out loss, with a limit of {utility.limit:g}"
    if utility.server_contribution is not None and utility.server_contribution <= 0:
        title += ". The client does better without the server"
    if view_only_defenses := report.setup.view_only_defenses:
        title += f". This excludes {'; '.join(view_only_defenses)}"
    return TableData(title, ["", "undefended", "defended"], rows)


def _build_recovery_table(title: str, reconstructions: dict[str, ReconstructionResult]) -> TableData:
    """Build a table with a column for each channel description in `reconstructions`, and a row for each metric."""
    columns = [reconstruction.recovered for reconstruction in reconstructions.values()]
    rows = []
    for metric in dict.fromkeys(metric for column in columns for metric in column):
        rates = [column.get(metric) for column in columns]
        if first_rate := next(filter(None, rates), None):
            rows.append([f"{first_rate.total:,} {get_metric_label(metric)}", *map(_format_rate, rates)])
    rows.append(["tokens by chance", *(format_percent(column["tokens"].floor) for column in columns)])
    return TableData(f"{title} (95% intervals)", ["", *reconstructions], rows)


def _build_bound_table(report: Report) -> TableData:
    rows = []
    if bound := report.bound:
        rates = map(format_percent, (bound.blind_rate, bound.measured, bound.tokens))
        rows.append([bound.traffic, f"{bound.shift:,.2f}", *rates])
    header = ["", "signal / noise", "best blind guess", "best attack", "bound"]
    return TableData("The most tokens that any attacker can read from these activations", header, rows)


def _build_gradient_gain_table(report: Report) -> TableData:
    """List the largest gain for each kind of traffic."""
    largest_gains = {gain.traffic: gain for gain in sorted(report.gradient_adds, key=lambda gain: gain.tokens.value)}
    rows = [
        [traffic, _format_interval(gain.tokens), _format_interval(gain.documents)]
        for traffic, gain in sorted(largest_gains.items())
    ]
    return TableData("Points that the gradient adds to activations alone", ["", "tokens", "whole documents"], rows)


def _build_probe_table(report: Report) -> TableData:
    """List the probe with the largest leak for each channel, kind of traffic and value of `oracle`."""
    best_probes: dict[tuple[str, str, bool], ReconstructionResult] = {}
    for channel, result in report.channels.items():
        probes = [reconstruction for reconstruction in result.readings if reconstruction.known_plaintext]
        for probe in sorted(probes, key=lambda probe: probe.leak):
            traffic = "" if channel == "active" else probe.traffic
            best_probes[CHANNEL_DESCRIPTIONS[channel], traffic, probe.oracle] = probe
    rows = []
    for (channel_description, traffic, _), probe in best_probes.items():
        token_rate = probe.recovered["tokens"]
        rows.append(
            [
                f"{traffic} {channel_description}".strip(),
                probe.label.replace("known plaintext, ", "").removesuffix(" (known plaintext)"),
                format_percent(token_rate.rate),
                format_percent(token_rate.floor),
                f"{token_rate.gate.excess:.2f}" if token_rate.gate else "",
                f"{probe.published_gate:.2f}",
            ]
        )
    header = ["", "best attack", "tokens", "floor", "gate", "published gate"]
    return TableData("Read by attacks that know the text of half of the documents", header, rows)


def _build_distinguisher_table(report: Report) -> TableData:
    rows = [
        [distinguisher.attack, distinguisher.question, _format_interval(distinguisher.auc, ".3f"), distinguisher.detail]
        for result in report.channels.values()
        for distinguisher in result.separations
    ]
    return TableData("Told apart (0.5 is chance)", ["attack", "tells", "AUC", ""], rows)


def _build_pooled_table(report: Report) -> TableData:
    """List the largest pooled effect for each channel and kind of traffic."""
    ascending_effects = sorted(report.pooled, key=lambda effect: effect.random_effects.value)
    largest_effects = {(effect.channel, effect.traffic): effect for effect in ascending_effects}
    rows = []
    for (channel, traffic), effect in sorted(largest_effects.items()):
        intervals = map(_format_interval, (effect.random_effects, effect.hierarchical))
        rows.append([f"{traffic} {CHANNEL_DESCRIPTIONS[channel]}", effect.attack, *intervals])
    title = f"Points above a constant guess, over {len(report.seeds)} seeds"
    return TableData(title, ["", "best attack", "random effects", "bootstrap"], rows)


def _format_interval(interval: Interval, format_spec: str = ".2f") -> str:
    return f"{interval.value:{format_spec}} ({interval.low:{format_spec}} to {interval.high:{format_spec}})"


def _format_rate(rate: Rate | None) -> str:
    return f"{format_percent(rate.rate)} ({100 * rate.low:.0f}-{100 * rate.high:.0f})" if rate else ""


def _format_cost(cost: Cost) -> list[str]:
    fields = (
        (cost.held_out_loss, ".3f"),
        (cost.perplexity, ",.1f"),
        (cost.bytes_a_token, ",.0f"),
        (cost.seconds_a_step, ".3f"),
    )
    return ["unmeasured" if value is None else format(value, format_spec) for value, format_spec in fields]
