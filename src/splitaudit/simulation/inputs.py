"""The traffic that an audit measures, whether it was simulated or recorded."""

from dataclasses import dataclass, field

from splitaudit.capture.format import Manifest
from splitaudit.corpus.documents import DatasetStatistics
from splitaudit.defenses.base import Defense
from splitaudit.results.schema import Cost, Finding, UtilityComparison
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.simulation.target import TargetSystem


@dataclass(frozen=True)
class AuditInputs:
    """All that is known of a system before any attack runs."""

    manifest: Manifest
    sources: list[LabeledCapture]
    # The defenses that the attacker can build, and the names of any others.
    defenses: list[str | Defense]
    unknown_defenses: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The remaining fields are None for recorded traffic. `undefended` is the same run with its defenses off.
    undefended: LabeledCapture | None = None
    statistics: DatasetStatistics | None = None
    cost: Cost | None = None
    price: UtilityComparison | None = None
    target_system: TargetSystem | None = None
