"""Extract the named scalar metrics that a sweep compares from an audit's report. Rates are in percent."""

from collections.abc import Iterator
from math import isfinite
from statistics import fmean

from splitaudit.config.registry import get_spec_name
from splitaudit.results.schema import Report
from splitaudit.results.scores import ChannelResult, ReconstructionResult

MetricItems = Iterator[tuple[str, float | None]]


def extract_metrics(report: Report, probe_suite: str, all_local_loss: float | None) -> dict[str, float]:
    """Return the finite metrics by name. If several results give the same name, the largest value is used.

    Args:
        probe_suite: The audit's option `probes`.
        all_local_loss: The held-out loss without a server or a defense, in nats, if it is known.
    """
    items = [*_iter_leak_metrics(report), *_iter_cost_metrics(report, all_local_loss)]
    probe_name = "nine-arms" if probe_suite == "published" else "probes"
    for channel, result in report.channels.items():
        items += [(f"{channel}/{name}", value) for name, value in _iter_channel_metrics(result, probe_name)]
    finite_items = [(name, float(value)) for name, value in items if value is not None and isfinite(value)]
    return dict(sorted(finite_items, key=lambda item: item[1]))


def extract_document_metrics(report: Report) -> dict[str, list[float]]:
    """Return a value for each held-out document, under `CHANNEL/ATTACK/tokens` and `CHANNEL/ATTACK/documents`."""
    metrics = {}
    for channel, result in report.channels.items():
        # In ascending order, so that the largest leak of each attack is written last.
        for inversion in sorted(filter(_is_held_out_inversion, result.readings), key=lambda inversion: inversion.leak):
            prefix = f"{channel}/{get_spec_name(inversion.attack)}"
            metrics[f"{prefix}/tokens"] = inversion.frame_rates
            metrics[f"{prefix}/documents"] = [100.0 * is_recovered for is_recovered in inversion.frames_read]
    return metrics


def _iter_leak_metrics(report: Report) -> MetricItems:
    if report.other_text_read is not None:
        yield "other_text_read", 100 * report.other_text_read
    for result in report.channels.values():
        for reconstruction in result.readings:
            if not reconstruction.oracle:
                yield "leak", 100 * max(0, reconstruction.leak)
                yield "gate", reconstruction.gates["tokens"].excess
                yield "tokens_read", 100 * reconstruction.recovered["tokens"].rate
                yield "documents_read", 100 * reconstruction.recovered["documents"].rate
            if _is_held_out_inversion(reconstruction) and get_spec_name(reconstruction.attack) == "ridge-beam":
                # The beam study's leakage: the larger of its probe's effect and the signal in the gradient norms.
                effect = reconstruction.effect.value if reconstruction.effect else 0
                yield "published_leak", max(0, effect, report.token_presence or 0)


def _iter_cost_metrics(report: Report, all_local_loss: float | None) -> MetricItems:
    if cost := report.cost:
        yield "held_out_loss", cost.held_out_loss
        yield "all_local_loss", all_local_loss
        yield "perplexity", cost.perplexity
        yield "bytes_a_token", cost.bytes_a_token
        if cost.held_out_loss is not None and all_local_loss is not None:
            yield "added_loss", cost.held_out_loss - all_local_loss
    if utility := report.price:
        yield "server_contribution", utility.server_contribution
        if utility.defended.perplexity and utility.undefended.perplexity:
            yield "perplexity_rise", 100 * (utility.defended.perplexity / utility.undefended.perplexity - 1)


def _iter_channel_metrics(result: ChannelResult, probe_name: str) -> MetricItems:
    for reconstruction in result.readings:
        if _is_held_out_inversion(reconstruction):
            attack_name = get_spec_name(reconstruction.attack)
            for metric, rate in reconstruction.recovered.items():
                yield f"{attack_name}/{metric}", 100 * rate.rate
            yield f"{attack_name}/first_wrong", 100 * (1 - fmean(reconstruction.openings_read))
            yield f"{attack_name}/leak", 100 * max(0, reconstruction.leak)
        elif reconstruction.arms and reconstruction.traffic != "training" and not reconstruction.oracle:
            yield from _iter_probe_metrics(reconstruction, probe_name)
    for distinguisher in result.separations:
        yield f"{distinguisher.attack}/auc", distinguisher.auc.value
        if distinguisher.agreement is not None and distinguisher.exact is not None:
            yield f"{distinguisher.attack}/rows", 100 * distinguisher.agreement
            yield f"{distinguisher.attack}/exact", 100 * distinguisher.exact / distinguisher.count
    for point in result.calibration:
        if point.attack == "probes":
            for metric, effect in point.effects.items():
                yield f"{probe_name}/{point.description}/{metric}", effect


def _iter_probe_metrics(probe: ReconstructionResult, probe_name: str) -> MetricItems:
    # The decoy study's probes predict the next token. The default probes may predict the current one too.
    if probe.effect and (probe_name == "probes" or probe.target == "next"):
        yield f"{probe_name}/gate", probe.published_gate
        yield f"{probe_name}/effect", probe.effect.value
        yield f"{probe_name}/effect_low", probe.effect.low


def _is_held_out_inversion(reconstruction: ReconstructionResult) -> bool:
    return not reconstruction.known_plaintext and not reconstruction.traffic.startswith("training")
