"""The result of an audit, as Python gets it and as report.json holds it. Rates are fractions from 0 to 1."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from splitaudit.common.wire import Channel, Message, Mode, PolicyName
from splitaudit.corpus.documents import DatasetStatistics
from splitaudit.results.scores import ChannelResult, Gate
from splitaudit.stats.effects import Interval, Pooled

Verdict = Literal["pass", "fail", "inconclusive"]


class Finding(BaseModel):
    """One reason why the verdict is not a pass.

    Attributes:
        code: A stable identifier, such as "text-recovered".
        effect: The verdict that it causes, unless another finding is a failure.
        message: What was observed.
        remedy: What the user can do about it.
        channel: None if it concerns the whole audit. No waiver applies to such a finding.
    """

    code: str
    effect: Literal["fail", "inconclusive"]
    message: str
    remedy: str
    channel: Channel | None = None


class Flag(BaseModel):
    """A sign that a result understates the leak. Each is also a finding, and rules out a pass.

    Attributes:
        code: The code of its finding.
        channel: The channel of the result.
        trigger: What was observed.
        reason: Why that makes the result unreliable.
        remedy: What the user can do about it.
    """

    code: str
    channel: Channel
    trigger: str
    reason: str
    remedy: str

    def to_finding(self) -> Finding:
        message = f"{self.trigger} {self.reason}"
        return Finding(code=self.code, effect="inconclusive", message=message, remedy=self.remedy, channel=self.channel)


class GradientGain(BaseModel):
    """An attack's recovery with the gradient minus its recovery from activations alone.

    Attributes:
        traffic: The name of the body of traffic.
        attack: The attack's name.
        tokens: The difference in the token rate, in points.
        documents: The difference in the document rate, in points.
    """

    traffic: str
    attack: str
    tokens: Interval
    documents: Interval


class Cost(BaseModel):
    """The model quality and the resource use of one run.

    Attributes:
        held_out_loss: The cross-entropy on the held-out documents in nats, or None if it was not measured.
        perplexity: The exponential of `held_out_loss`.
        bytes_a_token: The bytes that cross the cut per token.
        seconds_a_step: The duration of one step.
    """

    held_out_loss: float | None
    perplexity: float | None
    bytes_a_token: float
    seconds_a_step: float


class UtilityComparison(BaseModel):
    """The audited run against the undefended one with the same seed.

    Attributes:
        defended: The cost of the audited run.
        undefended: The cost of the run without defenses.
        added_loss: The rise in held-out loss in nats, or None if it was not measured.
        limit: The largest `added_loss` that is accepted.
        zero_response_loss: The held-out loss of a run that skips the server's blocks. For the latent system, of one
            with a zero response. None if no defense really runs.
        server_contribution: How much lower the defended loss is than that. At 0 or below, the server is useless.
    """

    defended: Cost
    undefended: Cost
    added_loss: float | None
    limit: float
    zero_response_loss: float | None = None
    server_contribution: float | None = None


class RecoveryBound(BaseModel):
    """What no attacker can exceed, in expectation, on the clipped and noisy activations of one body of traffic.

    Attributes:
        traffic: The name of that body of traffic.
        shift: The most by which a document can move its activations, in standard deviations of the noise.
        blind_rate: The rate of guessing the sample's most frequent token at each position.
        tokens: The bound on the token rate, for an attacker who knows only that distribution beforehand.
        measured: The token rate of the best attack.
    """

    traffic: str
    shift: float
    blind_rate: float
    tokens: float
    measured: float


class Example(BaseModel):
    """The recovery of one document.

    Attributes:
        traffic: The name of the body of traffic.
        recovered: For each scored token, whether it was recovered.
        original: The true text, only with `show_text`.
        read: The attack's text, only with `show_text`.
    """

    traffic: str
    recovered: list[bool]
    original: str | None = None
    read: str | None = None


class PooledEffect(BaseModel):
    """One attack's `ReconstructionResult.effect` over several seeds, in points.

    Attributes:
        channel: The attack's channel.
        traffic: The name of the body of traffic.
        attack: The attack's name.
        effects: The effect for each seed.
        random_effects: The estimate of a random-effects meta-analysis.
        hierarchical: The estimate of a bootstrap over seeds and frames.
    """

    channel: Channel
    traffic: str
    attack: str
    effects: list[float]
    random_effects: Pooled
    hierarchical: Interval


class Sampling(BaseModel):
    """The growth of the default sample.

    Attributes:
        looks: The number of times that it was measured, each time larger.
        steps: The number of training steps of the last look.
    """

    looks: int
    steps: int


class Setup(BaseModel):
    """What was audited.

    Attributes:
        model: The model's name or path, if it is known.
        cut: The server's block range, if it is known.
        mode: Training or inference.
        runtime: What ran the model, unless the traffic was recorded.
        workers: With `--ngl`, what each of llama.cpp's workers receives and runs.
        defenses: A description of each defense, in order.
        view_only_defenses: Those that the simulation applied only to the server's view. `Report.cost` and
            `Report.price` exclude them.
        attacks: The names of the attacks that reconstructed tokens.
        attacker: What the attacker is assumed to know, in words.
        documents: The counts of the data that was used, or None for a recorded capture.
        recorded: The messages that the traffic contains.
        sampling: None for a recorded capture.
    """

    model: str | None
    cut: str | None
    mode: Mode
    runtime: str = "torch"
    workers: list[str] = []
    defenses: list[str]
    view_only_defenses: list[str] = []
    attacks: list[str]
    attacker: str
    documents: DatasetStatistics | None = None
    recorded: list[Message] = []
    sampling: Sampling | None = None

    def describe_view_only_defenses(self) -> str | None:
        """Return None if every defense really ran."""
        if not self.view_only_defenses:
            return None
        return (
            f"For {'; '.join(self.view_only_defenses)}, the audit changed only what the server observes, and assumed "
            "that the scheme keeps the output exact. Its cost in loss, bytes and time is not measured."
        )


class SecretCounts(BaseModel):
    """The occurrences of one declared secret.

    Attributes:
        present: The number in the data.
        tested: The number in the text that an attack was scored on, or that was checked after a defense of text.
        recovered: The number that were recovered exactly, or that a defense of text left in the text.
        survived: The number that a defense of text left in the text, in whole or in part. None without such a defense.
    """

    present: int
    tested: int
    recovered: int
    survived: int | None = None


class SecretScan(BaseModel):
    """One declared secret in all documents, after the defenses of text.

    Attributes:
        is_conclusive: Whether the defense reports what it replaces. Any other may only have encoded a secret.
        checked: The occurrences in the text that is sent.
        survived: Those that remain after the defenses.
        documents: The distinct documents that have an occurrence.
        gate: If none survived, the bound on the rate of survival in similar documents.
    """

    is_conclusive: bool
    checked: int = 0
    survived: int = 0
    documents: int = 0
    gate: Gate | None = None


class Advice(BaseModel):
    """One next step, and the command that checks it."""

    text: str
    command: str


class Measurements(BaseModel):
    """All that a verdict is derived from, apart from the waivers.

    Attributes:
        channels: The result of each channel.
        findings: The findings that no score shows.
        price: The input of the utility gate, if it was measured.
        secrets_present: By declared secret, the number of its occurrences in the data.
        secret_scans: By declared secret, if a defense of text runs.
    """

    channels: dict[Channel, ChannelResult]
    findings: list[Finding]
    price: UtilityComparison | None
    secrets_present: dict[str, int] = {}
    secret_scans: dict[str, SecretScan] = {}


class Provenance(BaseModel):
    """The inputs that produced a report.

    Attributes:
        protocol: The SHA-256 hash of protocol.json.
        inputs: By input type, the SHA-256 hash of each input.
        versions: The versions of splitaudit, torch and transformers.
        seed: The audit's seed.
        finished: The time at which the audit ended, in UTC.
    """

    protocol: str
    inputs: dict[str, list[str]]
    versions: dict[str, str]
    seed: int
    finished: datetime


class Report(BaseModel):
    """The result of an audit.

    Attributes:
        version: The version of this schema.
        verdict: "pass", "fail" or "inconclusive".
        policy: "text" if all gates decide, and "secrets" if only the declared secrets and the utility gate do.
        summary: The verdict's reason, in a few sentences.
        other_text_read: With declared secrets, the highest rate at which an attack reads the tokens outside them.
        advice: What to do next.
        setup: What was audited.
        channels: The result of each of the nine channels.
        findings: The reasons why the verdict is not a pass, with the failures first.
        secrets: By declared secret.
        flags: The signs that a result understates the leak.
        gradient_adds: What each attack gains from the gradient.
        token_presence: The beam study's test of what a gradient's norm reveals, in points. It has no gate.
        cost: The cost of the audited run, or None for a recorded capture.
        price: The comparison with the undefended run, if there was one.
        bound: The bound for every attacker, if the activations are clipped and get Gaussian noise.
        examples: The recovery of a few documents.
        notes: Remarks on the sample and the method.
        seeds: With several seeds, the verdict of each.
        pooled: With several seeds, the effects over all of them.
        provenance: The inputs that produced this report.
    """

    version: int = 1
    verdict: Verdict
    policy: PolicyName = "text"
    summary: str
    other_text_read: float | None = None
    advice: list[Advice] = []
    setup: Setup
    channels: dict[Channel, ChannelResult]
    findings: list[Finding]
    secrets: dict[str, SecretCounts] = {}
    flags: list[Flag] = []
    gradient_adds: list[GradientGain] = []
    token_presence: float | None = None
    cost: Cost | None = None
    price: UtilityComparison | None = None
    bound: RecoveryBound | None = None
    examples: list[Example] = []
    notes: list[str] = []
    seeds: dict[int, Verdict] = {}
    pooled: list[PooledEffect] = []
    provenance: Provenance | None = None

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "inconclusive": 3}[self.verdict]
