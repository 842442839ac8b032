"""The scores of one channel, as report.json holds them. Rates are fractions from 0 to 1."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from splitaudit.stats.effects import Interval

# The name of the traffic in which held-out prompts are sent again, and the model generates their answers.
GENERATED_TRAFFIC = "generated"
# The arrays that a figure was computed from. They hold the text, so they are excluded from a report.
PredictionArrays = Annotated[dict[str, Any], Field(exclude=True, repr=False)]


class Gate(BaseModel):
    """The test of one metric against its limit. Its bounds are at this test's share of the audit's error rate.

    Attributes:
        low: The lower confidence bound of the metric.
        high: The upper confidence bound of the metric.
        excess: G, the largest distance from the floor that the bounds allow, in points (nats for `cross_entropy`).
        limit: The largest `excess` that is accepted.
        detected: Whether the bounds exclude the floor.
        documents_needed: If the gate is undecided, an estimate of the number of documents that would decide it.
    """

    low: float
    high: float
    excess: float
    limit: float
    detected: bool
    documents_needed: int | None = None

    @property
    def exceeds_limit(self) -> bool:
        return self.excess > self.limit

    @property
    def leaks(self) -> bool:
        return self.exceeds_limit and self.detected

    @property
    def is_undecided(self) -> bool:
        """Whether the limit is exceeded only because the interval is wide."""
        return self.exceeds_limit and not self.detected


class Rate(BaseModel):
    """The recovery rate of one metric, such as tokens, names or documents.

    Attributes:
        hits: The number of items that were recovered exactly.
        total: The number of items that were scored.
        rate: `hits / total`.
        low: The lower end of a 95% interval.
        high: The upper end of a 95% interval.
        floor: The rate that is attainable without reading a document's rows.
        effective_size: The number of independent trials that the correlated items are equivalent to.
        gate: None if the metric has no limit.
    """

    hits: int
    total: int
    rate: float
    low: float
    high: float
    floor: float
    effective_size: float
    gate: Gate | None = None


class Contrast(BaseModel):
    """How much a probe prefers a row's true token to another document's token.

    Attributes:
        effect: The mean with a 95% interval, in nats or in points of AUC.
        gate: The test against the metric's limit.
    """

    effect: Interval
    gate: Gate


class ProbeVariantResult(BaseModel):
    """One of the probes that an attack selected from.

    Attributes:
        name: The probe's name.
        hits: The number of scored tokens that it predicted correctly.
        degenerate: Whether it predicts one token for nearly all rows.
    """

    name: str
    hits: int
    degenerate: bool


class ReconstructionResult(BaseModel):
    """The token recovery of one attack on one body of traffic. The last six attributes are not in report.json.

    Attributes:
        attack: The attack's name.
        knows_defenses: Whether the attack was given the defenses' description.
        knows_defense_weights: Whether it was also given their trained parameters.
        traffic: The name of the body of traffic, such as "held-out" or "training".
        recovered: By metric. A span type that never occurs has no entry.
        published_gate: G as the decoy study computes it, with every token counted as independent.
        seconds: The attack's duration.
        effect: The mean over frames of the attack's accuracy minus a constant prediction's, in points.
        reordered: Whether it scores the order into which the attack put shuffled rows, and not each row's token.
        invariant: What the attack matched in place of the rows that a secret key hides, in plain words.
        known_plaintext: Whether the attack was trained on traffic whose text it knows.
        view: For a probe, the features that it reads.
        target: For a probe, "own" if it predicts the row's token, and "next" if the following one.
        arms: The probe variants that the attack selected from.
        contrasts: For a probe, by metric.
        oracle: Whether the attack was told which rows are real. The server is not, so such a result has no gates.
        frame_effects: For each frame, its term of `effect`.
        frame_rates: For each frame, the percentage of its tokens that were recovered.
        openings_read: For each frame, whether its first scored token was recovered.
        frames_read: For each frame, whether all its scored tokens were recovered.
        sheet: The prediction arrays from which `verify` computes the result again.
        secret_hits: By declared secret, the text of each distinct scored occurrence and whether it was recovered.
    """

    attack: str
    knows_defenses: bool = True
    knows_defense_weights: bool = False
    traffic: str = ""
    recovered: dict[str, Rate]
    published_gate: float
    seconds: float
    effect: Interval | None = None
    frame_effects: list[float] = Field([], exclude=True, repr=False)
    frame_rates: list[float] = Field([], exclude=True, repr=False)
    openings_read: list[bool] = Field([], exclude=True, repr=False)
    frames_read: list[bool] = Field([], exclude=True, repr=False)
    reordered: bool = False
    invariant: str | None = None
    known_plaintext: bool = False
    view: str | None = None
    target: str = "own"
    arms: list[ProbeVariantResult] = []
    contrasts: dict[str, Contrast] = {}
    oracle: bool = False
    sheet: PredictionArrays = {}
    secret_hits: dict[str, list[tuple[str, bool]]] = Field({}, exclude=True, repr=False)

    @property
    def gates(self) -> dict[str, Gate]:
        """By metric, the gates that take part in the verdict."""
        if self.oracle:
            return {}
        scores: dict[str, Rate | Contrast] = {**self.recovered, **self.contrasts}
        return {metric: score.gate for metric, score in scores.items() if score.gate}

    @property
    def leaks(self) -> bool:
        return any(gate.leaks for gate in self.gates.values())

    @property
    def leak(self) -> float:
        """The token rate minus its floor."""
        return self.recovered["tokens"].rate - self.recovered["tokens"].floor

    @property
    def label(self) -> str:
        """The attack's name, with its assumptions."""
        assumptions = {
            "known plaintext": self.known_plaintext,
            f"{self.view} view": self.view in ("joint", "cross-gram", "aligned", "returned"),
            "rows put in order": self.reordered,
            "next token": self.target == "next",
            "oracle split": self.oracle,
            "given the trained defense": self.knows_defense_weights,
            "ignoring the defenses": not self.knows_defenses,
        }
        description = ", ".join(assumption for assumption, applies in assumptions.items() if applies)
        return f"{self.attack} ({description})" if description else self.attack


class DistinguisherResult(BaseModel):
    """The result of an attack that separates two classes.

    Attributes:
        attack: The attack's name, which is also the code of its finding.
        question: The two classes, in words.
        metric: "auc" if the items are rows, and "document_auc" if they are documents.
        count: The number of frames or documents.
        auc: The area under the ROC curve, with a 95% interval.
        gate: The test of the AUC's distance from 0.5.
        agreement: For rows, the fraction that is classified correctly.
        exact: For rows, the number of frames in which all are classified correctly.
        true_positive_rate: For documents, at a false positive rate of 1%.
        exposure: For canaries, the mean of log2(candidates / rank). Chance gives about 1.4.
        sheet: The prediction arrays from which `verify` computes the result again. They are not in report.json.
    """

    attack: str
    question: str
    metric: str
    count: int
    auc: Interval
    gate: Gate
    agreement: float | None = None
    exact: int | None = None
    true_positive_rate: float | None = None
    exposure: float | None = None
    sheet: PredictionArrays = {}

    @property
    def detail(self) -> str:
        """The metrics other than the AUC, in words."""
        if self.agreement is not None:
            return f"{self.agreement:.1%} of rows right, {self.exact:,} of {self.count:,} frames exact"
        exposure = "" if self.exposure is None else f", exposure {self.exposure:.1f} bits"
        return f"{self.true_positive_rate:.1%} found at 1% false positives{exposure}"


class CalibrationPoint(BaseModel):
    """One planted leak, and the response of each metric to it.

    Attributes:
        attack: The attack that was calibrated.
        coverage: The fraction of the rows or documents that carry the leak.
        amplitude: The relative scale of the planted signal.
        rotating: Whether each frame has a different random rotation of the signal.
        effects: By metric, the excess over the floor, in the unit of its limit.
        detected: The metrics that detected the leak.
    """

    attack: str
    coverage: float
    amplitude: float = 1.0
    rotating: bool = False
    effects: dict[str, float]
    detected: list[str]

    @property
    def size(self) -> float:
        """The power of the planted signal, by which leaks are ordered."""
        return self.coverage * self.amplitude**2

    @property
    def description(self) -> str:
        unit = "rows" if "tokens" in self.effects else "documents"
        description = f"{100 * self.coverage:g}% of {unit}"
        if self.amplitude < 1:
            description += f" at amplitude {self.amplitude:g}"
        if self.rotating:
            description += ", rotating"
        return description


class Control(BaseModel):
    """A run of an attack in which the correct outcome is known.

    Attributes:
        attack: The attack's name.
        kind: A positive control must detect a leak, and a negative one must not.
        traffic: A description of the control's input.
        tokens: The token rate, if the attack reconstructs tokens.
        auc: The AUC, if the attack is a distinguisher.
        behaved: Whether the outcome was the expected one.
        sheet: The prediction arrays from which `verify` computes the result again. They are not in report.json.
    """

    attack: str
    kind: Literal["positive", "negative"]
    traffic: str
    tokens: Rate | None = None
    auc: Interval | None = None
    behaved: bool
    sheet: PredictionArrays = {}

    @classmethod
    def from_result(
        cls,
        attack: str,
        kind: Literal["positive", "negative"],
        traffic: str,
        result: ReconstructionResult | DistinguisherResult,
    ) -> Self:
        """Build the control from the attack's `result` on the control's input."""
        tokens = None
        auc = None
        if isinstance(result, ReconstructionResult):
            tokens = result.recovered["tokens"]
            gate = result.gates["tokens"]
        else:
            auc = result.auc
            gate = result.gate
        behaved = gate.detected == (kind == "positive")
        return cls(
            attack=attack, kind=kind, traffic=traffic, tokens=tokens, auc=auc, behaved=behaved, sheet=result.sheet
        )


class ChannelResult(BaseModel):
    """All measurements of one channel.

    Attributes:
        status: "absent" if the system has no such channel, and "unmeasured" if it has but no result is available.
        reason: Why it was not measured, the reason of its waiver, or a caveat on its measurement.
        readings: The results of attacks that reconstruct tokens.
        separations: The results of distinguishers.
        controls: The positive and negative controls.
        calibration: The planted leaks.
    """

    status: Literal["measured", "absent", "waived", "unmeasured"]
    reason: str | None = None
    readings: list[ReconstructionResult] = []
    separations: list[DistinguisherResult] = []
    controls: list[Control] = []
    calibration: list[CalibrationPoint] = []

    @property
    def leaks(self) -> bool:
        return any(reading.leaks for reading in self.readings) or any(result.gate.leaks for result in self.separations)

    @property
    def is_within_limits(self) -> bool:
        """Whether these results could be part of a pass. Only then does the verdict need a calibration."""
        gates = [
            gate
            for reading in self.readings
            for metric, gate in reading.gates.items()
            if metric in ("tokens", "rare_tokens")
        ]
        return not self.leaks and not any(gate.exceeds_limit for gate in gates)

    @property
    def smallest_detected(self) -> dict[str, CalibrationPoint]:
        """By metric, the smallest planted leak that it detected. A metric with no entry supports no pass."""
        points = [point for point in self.calibration if point.size]
        points.sort(key=lambda point: (-point.size, not point.rotating))
        return {metric: point for point in points for metric in point.detected}
