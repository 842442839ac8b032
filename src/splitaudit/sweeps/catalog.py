"""The sweep over every defense, at its published setting and at the strongest one that holds the utility gate."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from splitaudit.audit.plan import plan_audit
from splitaudit.common.errors import make_unknown_name_error
from splitaudit.common.files import write_file
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import AuditOptions, ReproduceOptions
from splitaudit.config.toml import read_toml
from splitaudit.corpus.documents import DatasetSplit
from splitaudit.report.tables import TableData
from splitaudit.results.schema import Cost
from splitaudit.simulation.baselines import run_baseline_system
from splitaudit.sweeps.design import PUBLISHED_STUDY_DIRECTORY, Cell, PublishedStudy, Study
from splitaudit.sweeps.leaderboard import NOTES, build_leaderboards, summarize_leaderboards
from splitaudit.sweeps.results import CellResult, System
from splitaudit.sweeps.sweep import Sweeper, log

CATALOG_PATH = PUBLISHED_STUDY_DIRECTORY / "catalog.toml"
# Each is a run of the system, so a system that trains gets fewer.
BISECTION_COUNT = 5
TRAINED_BISECTION_COUNT = 3


class SettingSearch(BaseModel):
    """The range of the value that replaces `{}` in `spec`. The loss is taken to rise from `weak` to `strong`."""

    model_config = ConfigDict(extra="forbid")
    spec: str
    weak: float
    strong: float
    is_integer: bool = False

    def find_strongest(self, holds_gate: Callable[[str], bool], bisection_count: int) -> str:
        """Return the strongest spec that `holds_gate` accepts, by geometric bisection, or else the weakest."""
        weak, strong = self.weak, self.strong
        for _ in range(bisection_count):
            value = math.sqrt(weak * strong)
            value = round(value) if self.is_integer else float(f"{value:.3g}")
            weak, strong = (value, strong) if holds_gate(self._format_spec(value)) else (weak, value)
        is_unbounded = strong == self.strong and holds_gate(self._format_spec(strong))
        return self._format_spec(strong if is_unbounded else weak)

    def _format_spec(self, value: float) -> str:
        return self.spec.format(f"{value:g}")


class CatalogEntry(BaseModel):
    """`documents` replaces the size of the small sample, where the attack is slow."""

    model_config = ConfigDict(extra="forbid")
    claim: str = ""
    trains: bool = False
    published: list[str] = []
    search: SettingSearch | None = None
    documents: int | None = None


class Catalog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    options: dict[str, Any]
    trained: dict[str, Any]
    paper: dict[str, Any]
    cuts: dict[str, str]
    entries: dict[str, CatalogEntry]


class CatalogSweeper(Sweeper):
    """Its study has the published settings. It adds the strongest ones before any cell runs."""

    def __init__(self, options: ReproduceOptions) -> None:
        self.options = options
        self.catalog = Catalog(**read_toml(CATALOG_PATH))
        names = [name.strip().lower() for name in options.entry] or self.catalog.entries
        for name in names - self.catalog.entries.keys():
            raise make_unknown_name_error("entry", name, self.catalog.entries)
        self.entries = {name: self.catalog.entries[name] for name in names}
        self.cuts = {options.model: options.cut} if options.model and options.cut else self.catalog.cuts
        published = PublishedStudy(title="The defenses, each priced and attacked", notes=NOTES)
        # Until the search has run, a weak setting stands for the strongest, so that all input is checked first.
        cells = [*self._iter_cells(lambda search, _: search.spec.format(f"{search.weak:g}"))]
        super().__init__(Study(CATALOG_PATH, cells, None, published), options.out, options.ray)

    def prepare_tasks(self) -> None:
        self.tasks = self.create_tasks([*self._iter_cells(self._find_strongest_setting)])

    def build_tables(self, cells: list[CellResult]) -> list[TableData]:
        return build_leaderboards(cells, {name: entry.claim for name, entry in self.entries.items()})

    def summarize(self, cells: list[CellResult], systems: list[System], *_: Any) -> str:
        return summarize_leaderboards(cells)

    def _iter_cells(self, find_setting: Callable[[SettingSearch, AuditOptions], str]) -> Iterator[Cell]:
        for model, cut in self.cuts.items():
            for name, entry in self.entries.items():
                values = self.catalog.options | (self.catalog.trained if entry.trains else {})
                values |= (
                    self.catalog.paper
                    if self.options.scale == "paper"
                    else {"documents": entry.documents or values["documents"]}
                )
                options = AuditOptions.parse(values | {"model": model, "cut": cut, "data": self.options.data})
                settings = {
                    "published": entry.published,
                    "strongest": [find_setting(entry.search, options)] if entry.search else [],
                }
                for kind, specs in settings.items():
                    if specs:
                        labels = {"model": model, "defense": name, "kind": kind, "setting": " + ".join(specs)}
                        yield Cell(labels, options.replace_values(defense=specs))

    def _find_strongest_setting(self, search: SettingSearch, options: AuditOptions) -> str:
        def holds_gate(spec: str) -> bool:
            return self._measure_loss(options, [spec]) - self._measure_loss(options, []) <= options.utility_limit

        spec = search.find_strongest(holds_gate, TRAINED_BISECTION_COUNT if options.steps else BISECTION_COUNT)
        log.info(f"Searched the utility gate on {options.model}: {spec}.")
        return spec

    def _measure_loss(self, options: AuditOptions, defenses: list[str]) -> float:
        """Return the held-out loss that the cell with `defenses` would report. It is stored, so a search resumes."""
        defended = options.replace_values(defense=defenses)
        path = self.store.directory / "cells" / f"{self.create_tasks([Cell({}, defended)])[0].result.id}.cost.json"
        try:
            cost = Cost.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            self.open_scratch_directory()
            split = self.cache.get_or_compute("split", options.model_dump_json(), partial(self._draw_split, options))
            cost = run_baseline_system(SystemConfig.from_options(defended), split, self.cache, records_all=True)[1]
            path.parent.mkdir(exist_ok=True)
            write_file(path, cost.model_dump_json(), 0o644)
        return math.inf if cost.held_out_loss is None else cost.held_out_loss

    def _draw_split(self, options: AuditOptions) -> DatasetSplit:
        look = next(plan_audit(options, self.cache).iter_looks())
        assert look
        return look.partition
