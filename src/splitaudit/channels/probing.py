"""The known-plaintext probes on a channel, with their controls and their calibration on synthetic leaks."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice

from splitaudit.attacks.model_free.features import ViewName, has_view
from splitaudit.attacks.model_free.probes import LinearProbe, NearestProbe, TrainedProbes
from splitaudit.channels import diagnostics
from splitaudit.channels.base import AuditContext
from splitaudit.channels.known_plaintext import ProbeExperiment
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes
from splitaudit.channels.probe_dataset import ProbeDataset
from splitaudit.channels.probe_prediction import ProbeFactory
from splitaudit.channels.synthetic_leaks import DEFAULT_LEAKS, PUBLISHED_LEAKS, SyntheticLeak, inject_codewords
from splitaudit.common.progress import show_spinner, track_progress
from splitaudit.common.wire import CHANNEL_MESSAGES, Channel
from splitaudit.results.scores import CalibrationPoint, Control, ReconstructionResult
from splitaudit.scoring.reconstruction import TOKEN_METRICS
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture

CONTROL_ROW_COUNT = 8192
CALIBRATION_ROW_COUNT = 2**17


@dataclass(frozen=True)
class ProbeSuite:
    probes: dict[str, ProbeFactory]
    # The first view of a channel also serves for its positive control and its calibration.
    views: dict[Channel, tuple[ViewName, ...]]
    # Whether the probes also run with the true mask of real rows.
    uses_oracle: bool = False


def make_trained_probe_factory(*families: str, restart_count: int = 1) -> ProbeFactory:
    return partial(TrainedProbes, families=families, restart_count=restart_count)


CLOSED_FORM_PROBES: dict[str, ProbeFactory] = {"linear-probe": LinearProbe, "nearest-probe": NearestProbe}
PROBE_FAMILIES = ("coordinate", "invariant", "graph")
fit_nine_probe_variants = make_trained_probe_factory(*PROBE_FAMILIES, restart_count=3)
QUICK_SUITE = ProbeSuite(
    CLOSED_FORM_PROBES | {"trained-probes": make_trained_probe_factory(*PROBE_FAMILIES)},
    {
        "forward": ("forward",),
        "gradient": ("gradient", "returned"),
        "joint": ("combined",),
        "response": ("response",),
        "active": ("gradient",),
    },
)
FULL_SUITE = ProbeSuite(
    CLOSED_FORM_PROBES
    | {"trained-probes": fit_nine_probe_variants, "transformer-probe": make_trained_probe_factory("transformer")},
    QUICK_SUITE.views | {"joint": ("combined", "joint", "cross-gram")},
    uses_oracle=True,
)
PROBE_SUITES = {
    "auto": QUICK_SUITE,
    "quick": QUICK_SUITE,
    "all": FULL_SUITE,
    "published": ProbeSuite(
        {"nine-arms": fit_nine_probe_variants}, QUICK_SUITE.views | {"gradient": ("gradient",), "joint": ("joint",)}
    ),
}
# These detect fixed and rotating codewords about as well as all probes do, in a fraction of the time.
CALIBRATION_PROBES = CLOSED_FORM_PROBES | {"trained-probes": make_trained_probe_factory("invariant")}


@dataclass(frozen=True)
class ProbingEvaluator:
    """With `--probes auto`, the probes are skipped if a preceding evaluator's reading shows a leak."""

    suite: ProbeSuite
    name = "probes"

    def list_attack_names(self) -> list[str]:
        return list(self.suite.probes)

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        return self.evaluate_sources(context, channel, thresholds, previous, context.list_sources(channel))

    def evaluate_sources(
        self,
        context: AuditContext,
        channel: Channel,
        thresholds: Thresholds,
        previous: EvaluatorOutcome,
        sources: list[LabeledCapture],
    ) -> EvaluatorOutcome:
        views = self.suite.views.get(channel, ())
        is_requested = context.threat_model.probes != "auto" or context.threat_model.calibration == "published"
        is_read = context.is_decided_by(previous.readings) and not previous.has_partial_reading
        if not views or (is_read and not is_requested):
            return EvaluatorOutcome()
        thresholds = thresholds.split_alpha(len(sources) * len(views) * len(self.suite.probes) * 2)
        experiment = ProbeExperiment(
            self.suite.probes, context.tokenizer, context.secret_patterns, thresholds, context.store, context.device
        )
        return collect_outcomes(self._run_with_controls(context, channel, experiment, previous, sources))

    def _run_with_controls(
        self,
        context: AuditContext,
        channel: Channel,
        experiment: ProbeExperiment,
        previous: EvaluatorOutcome,
        sources: list[LabeledCapture],
    ) -> Iterator[EvaluatorOutcome]:
        channel_outcome = previous
        for source in sources:
            targets = ("own", "next", "shuffled") if source is sources[0] else ("own", "next")
            for reading in self._probe_source(context, channel, experiment, source, targets):
                outcome = _convert_to_outcome(reading)
                channel_outcome = channel_outcome.merge(outcome)
                yield outcome
            is_scored = any(reading.traffic.startswith(source.name) for reading in channel_outcome.readings)
            if not is_scored and len(sources) > 1:
                yield EvaluatorOutcome(findings=(diagnostics.make_unscored_finding(channel, source.name),))
        if len(channel_outcome.readings) == len(previous.readings):
            return
        view = self.suite.views[channel][0]
        build_dataset = partial(_build_planted_dataset, context, channel, view, sources[0])
        controls = _run_positive_controls(experiment, build_dataset(SyntheticLeak(), CONTROL_ROW_COUNT), view)
        yield EvaluatorOutcome(controls=controls)
        is_published = context.threat_model.calibration == "published"
        if is_published or channel_outcome.to_channel_result().is_within_limits:
            probes = experiment.probes if is_published else CALIBRATION_PROBES
            experiment = replace(experiment, probes=probes, allow_second_fold=False)
            undetected_metrics = set(TOKEN_METRICS)
            for leak in track_progress(PUBLISHED_LEAKS if is_published else DEFAULT_LEAKS, f"Calibrating {channel}"):
                if readings := experiment.evaluate_probes(build_dataset(leak, CALIBRATION_ROW_COUNT), view, ("own",)):
                    point = _build_calibration_point(self.name, leak, readings)
                    yield EvaluatorOutcome(calibration=(point,))
                    undetected_metrics -= set(point.detected)
                # The verdict needs each metric's smallest detected leak, and a curve needs two points.
                if not (is_published or undetected_metrics or leak is DEFAULT_LEAKS[0]):
                    return

    def _probe_source(
        self,
        context: AuditContext,
        channel: Channel,
        experiment: ProbeExperiment,
        source: LabeledCapture,
        targets: Sequence[str],
    ) -> Iterator[ReconstructionResult]:
        # The key says whether an oracle supplied the masks.
        keep_masks_by_oracle = {False: context.get_row_analysis(source).predict_real_row_masks(channel, source)}
        if self.suite.uses_oracle and context.get_row_analysis().has_decoys:
            keep_masks_by_oracle[True] = [truth.real_rows for truth in source.truths]
        for view in self.suite.views[channel]:
            view_experiment = experiment
            if view == "returned" and not self.suite.uses_oracle:
                # The server computes this gradient from the other, so cheap probes suffice to detect a faulty capture.
                view_experiment = replace(experiment, probes=CLOSED_FORM_PROBES)
            for is_oracle, keep_masks in keep_masks_by_oracle.items():
                dataset = ProbeDataset(source.iter_sequences, source.truths, keep_masks)
                with show_spinner(f"Probing {source.name} traffic: {view}"):
                    readings = view_experiment.evaluate_probes(dataset, view, targets)
                for reading in readings:
                    reading.traffic = source.name
                    reading.oracle = is_oracle
                    yield reading


def _convert_to_outcome(reading: ReconstructionResult) -> EvaluatorOutcome:
    """A reading on shuffled labels is a negative control, which an oracle's readings do not need."""
    if reading.target != "shuffled":
        return EvaluatorOutcome(readings=(reading,))
    if reading.oracle:
        return EvaluatorOutcome()
    description = f"the {reading.view} view, with shuffled labels"
    return EvaluatorOutcome(controls=(Control.from_result(reading.attack, "negative", description, reading),))


def _run_positive_controls(experiment: ProbeExperiment, dataset: ProbeDataset, view: ViewName) -> tuple[Control, ...]:
    # The trained probes select their best variant, so one variant that detects the leak suffices.
    probes = {
        name: make_trained_probe_factory("coordinate") if name in ("trained-probes", "nine-arms") else fit_probe
        for name, fit_probe in experiment.probes.items()
    }
    experiment = replace(experiment, probes=probes, thresholds=Thresholds(experiment.thresholds.limits))
    readings = experiment.evaluate_probes(dataset, view, ("own",))
    return tuple(
        Control.from_result(reading.attack, "positive", "a codeword in every row", reading) for reading in readings
    )


def _build_calibration_point(
    attack: str, leak: SyntheticLeak, readings: list[ReconstructionResult]
) -> CalibrationPoint:
    """Record the largest effect of `leak` on each metric, and the metrics by which any probe detected it."""
    max_effects: dict[str, float] = {}
    detected_metrics = set()
    for reading in readings:
        rates = reading.recovered
        effects = {metric: 100 * (rates[metric].rate - rates[metric].floor) for metric in TOKEN_METRICS}
        effects |= {metric: contrast.effect.value for metric, contrast in reading.contrasts.items()}
        for metric, effect in effects.items():
            max_effects[metric] = max(effect, max_effects.get(metric, effect))
            if reading.gates[metric].detected:
                detected_metrics.add(metric)
    return CalibrationPoint(attack=attack, **asdict(leak), effects=max_effects, detected=sorted(detected_metrics))


def _build_planted_dataset(
    context: AuditContext, channel: Channel, view: ViewName, source: LabeledCapture, leak: SyntheticLeak, row_count: int
) -> ProbeDataset:
    """Inject `leak` into about the first `row_count` rows of `source`, or fewer if wide, as all are held in memory."""
    row_count = min(row_count, row_count * 256 // max(source.view.widths.values()) + CONTROL_ROW_COUNT)
    sequence_count = max(16, row_count // max(len(truth.tokens) for truth in source.truths))
    keep_masks = context.get_row_analysis(source).predict_real_row_masks(channel, source)
    usable = ((index, sequence) for index, sequence in enumerate(source.iter_sequences()) if has_view(sequence, view))
    sequences_by_index = {
        index: sequence.select_messages(CHANNEL_MESSAGES[channel]) for index, sequence in islice(usable, sequence_count)
    }
    truths = [source.truths[index] for index in sequences_by_index]
    planted_sequences = inject_codewords(list(sequences_by_index.values()), truths, leak)
    return ProbeDataset(planted_sequences.__iter__, truths, [keep_masks[index] for index in sequences_by_index])
