"""The result of a sweep, which is also the schema of results.json and cell.json."""

from typing import Literal

from pydantic import BaseModel, Field

from splitaudit.corpus.documents import DatasetStatistics
from splitaudit.report.tables import TableData
from splitaudit.results.schema import Verdict

# `holds` is a partial audit (the option `only`) in which every gate and control passed.
CellStatus = Literal["pass", "holds", "inconclusive", "error", "fail"]


class CellResult(BaseModel):
    """A cell with an `error` has no verdict and no metrics. docs/sweeps.md lists the metrics in `figures`."""

    version: Literal[1] = 1
    id: str
    labels: dict[str, str]
    seed: int
    cut: str | None
    # The system id, which is independent of the seed, attack or limits.
    system: str
    error: str | None = None
    verdict: Verdict | None = None
    findings: list[str] = []
    figures: dict[str, float] = Field({}, repr=False)
    # For a metric of `tokens` or `documents`: its value for each held-out document.
    by_document: dict[str, list[float]] = Field({}, repr=False)
    # Document counts, including those that `length` truncated. None for a capture.
    usage: DatasetStatistics | None = Field(None, repr=False)
    seconds: float = 0.0

    @property
    def standing(self) -> CellStatus:
        return "holds" if self.findings == ["partial-audit"] else self.verdict or "error"


class System(BaseModel):
    """The aggregate of one system's cells: the maximum of each leak metric and the mean of each cost metric."""

    id: str
    labels: dict[str, str]
    standing: CellStatus
    figures: dict[str, float]

    @property
    def name(self) -> str:
        return "; ".join(f"{axis}: {label}" for axis, label in self.labels.items()) or "the one configuration"


class Sweep(BaseModel):
    version: Literal[1] = 1
    title: str
    summary: str
    recommended: System | None
    systems: list[System]
    cells: list[CellResult]
    confirmations: list[CellResult]
    # The placement analysis, and the comparisons with a published study.
    tables: list[TableData]
    notes: list[str]
    # In nats: the minimum over the cells.
    utility_limit: float
