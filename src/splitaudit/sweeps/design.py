"""Expand a study file into cells. This module does not import torch, so errors in the file are reported quickly."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from splitaudit.common.errors import InputError, format_validation_errors, make_unknown_name_error
from splitaudit.common.progress import escape_control_characters
from splitaudit.config.options import AuditOptions
from splitaudit.config.toml import normalize_option_names, read_toml
from splitaudit.sweeps.error_hints import explain_flags_in_errors

MAX_CELL_COUNT = 10_000
PUBLISHED_STUDY_DIRECTORY = Path(__file__).with_name("published")
# Cells are compared with each other, so their sample size is fixed, whereas an audit's grows.
DEFAULT_SAMPLE = {"documents": 256, "steps": 128}
# TOML has no null, so this value marks an omitted option.
NONE_VALUE = "none"

EscapedText = Annotated[str, AfterValidator(escape_control_characters)]


class Comparison(BaseModel):
    """The definition of a table that compares measured metrics with published values.

    Attributes:
        rows: The published value by row name. A row name lists the labels of the cells that the row aggregates.
        columns: The metric name by heading. `{row}` in a metric name is replaced by the row name, which then
            does not filter the cells.
        where: Labels that every aggregated cell must have.
    """

    model_config = ConfigDict(extra="forbid")
    title: EscapedText
    rows: dict[EscapedText, EscapedText]
    columns: dict[EscapedText, str]
    where: EscapedText = ""
    statistic: Literal["mean", "partial_r2", "prediction"] = "mean"
    digits: int = Field(2, ge=0, le=12)


class PublishedStudy(BaseModel):
    """The `[published]` table of a study file.

    Attributes:
        contrasts: The attack whose results are compared in pairs.
        family: The minimum number of comparisons that share the error rate.
    """

    model_config = ConfigDict(extra="forbid")
    title: EscapedText
    notes: list[EscapedText] = []
    compare: list[Comparison] = []
    contrasts: EscapedText | None = None
    family: int = 1


@dataclass(frozen=True)
class Cell:
    """One configuration with one seed. `labels` has its value on each grid axis other than `seed`."""

    labels: dict[str, str]
    options: AuditOptions


@dataclass(frozen=True)
class Study:
    path: Path
    cells: list[Cell]
    out: Path | None
    published: PublishedStudy | None


class _AxisValue(NamedTuple):
    label: str
    option_values: dict[str, Any]


def read_study(path: Path, scale: str = "small", **overrides: Any) -> Study:
    """Read a study file and expand its grid.

    Args:
        scale: With `paper`, the file's `[paper]` table overrides its options and its grid.
        overrides: Options that replace those at the top level of the file.

    Raises:
        InputError: If the file or the options of any cell are invalid, or there are over `MAX_CELL_COUNT` cells.
    """
    base_values = read_toml(path)
    paper_values = _parse_table(base_values.pop("paper", {}), "paper")
    grid = _parse_table(base_values.pop("grid", {}), "grid")
    if scale == "paper":
        grid |= _parse_table(paper_values.pop("grid", {}), "paper.grid")
        base_values |= paper_values
    published = _parse_published(base_values.pop("published")) if "published" in base_values else None
    output_directory = base_values.pop("out", None)
    with explain_flags_in_errors(path):
        cells = _expand_grid(base_values | overrides, grid)
    return Study(path, cells, None if output_directory is None else Path(str(output_directory)), published)


def _parse_published(table: Any) -> PublishedStudy:
    try:
        return PublishedStudy(**_parse_table(table, "published"))
    except ValidationError as error:
        raise InputError(*(f"[published] {line}" for line in format_validation_errors(error))) from error


def _expand_grid(base_values: dict[str, Any], grid: dict[str, Any]) -> list[Cell]:
    """Return the distinct cells of the Cartesian product of the axes. All invalid options are reported together."""
    axes = {name: _parse_axis(name, values) for name, values in grid.items()}
    _check_cell_count(math.prod(map(len, axes.values())))
    cells: list[Cell] = []
    error_messages: list[str] = []
    for combination in product(*axes.values()):
        grid_point = dict(zip(axes, combination, strict=True))
        values = dict(base_values)
        # Axes of tables are applied last, so that one system can override an option that the grid varies.
        for name in sorted(grid_point, key=lambda name: name not in AuditOptions.model_fields):
            values |= grid_point[name].option_values
        try:
            options = AuditOptions.parse({key: value for key, value in values.items() if not _is_none(value)})
        except InputError as error:
            error_messages += error.args
            continue
        if options.junit:
            error_messages.append("A sweep writes no JUnit file. Remove the key `junit`, or run one audit.")
        labels = _build_labels(grid_point, values)
        cells += [Cell(labels, seed_options) for seed_options in _expand_seeds(options)]
        _check_cell_count(len(cells))
    if error_messages:
        raise InputError(*dict.fromkeys(error_messages))
    distinct_cells = {(*cell.labels.values(), cell.options.model_dump_json()): cell for cell in cells}
    return list(distinct_cells.values())


def _expand_seeds(options: AuditOptions) -> list[AuditOptions]:
    """Return the options of each seed, with a fixed sample size. A capture has neither a seed nor a sample size."""
    if options.capture:
        return [options]
    defaults = {name: value for name, value in DEFAULT_SAMPLE.items() if getattr(options, name) is None}
    seeds = range(options.seed, options.seed + options.seeds)
    return [options.replace_values(seed=seed, seeds=1, **defaults) for seed in seeds]


def _build_labels(grid_point: dict[str, _AxisValue], values: dict[str, Any]) -> dict[str, str]:
    """Label an option's axis with its effective value in `values`, which a table may have overridden."""
    labels = {}
    for name, axis_value in grid_point.items():
        if name != "seed":
            label = _format_label(values[name], name) if name in AuditOptions.model_fields else axis_value.label
            labels[escape_control_characters(name)] = escape_control_characters(label)
    return labels


def _parse_axis(name: str, values: Any) -> list[_AxisValue]:
    """Parse a list of one option's values or, if `name` is not an option, a list of tables of options."""
    if name == "seeds":
        raise InputError("seeds is a count, so put it above [grid]. To list them there, write seed = [1, 2].")
    if not isinstance(values, list) or not values:
        raise InputError(f"[grid] {name} needs a list with at least one value, as in cut = [3, 6].")
    if name == "out":
        raise InputError("A sweep has one output directory. Move the key `out` above [grid], or use --out.")
    if name in AuditOptions.model_fields:
        return [_AxisValue(_format_label(value, name), {name: value}) for value in values]
    if not all(isinstance(value, dict) for value in values):
        raise make_unknown_name_error("option", name, AuditOptions.model_fields)
    axis_values = []
    for table in map(normalize_option_names, values):
        label = table.pop("name", None) or _format_label(table)
        axis_values.append(_AxisValue(str(label), table))
    if len({axis_value.label for axis_value in axis_values}) < len(axis_values):
        raise InputError(f"Two tables of [[grid.{name}]] have the same name. Give each a unique `name`.")
    return axis_values


def _format_label(value: Any, option_name: str = "") -> str:
    if option_name == "secret" and not _is_none(value):
        # Only the names are shown, as a pattern may be the secret itself.
        declarations = value if isinstance(value, list | dict) else [value]
        value = [str(declaration).partition("=")[0] for declaration in declarations]
    if isinstance(value, dict):
        return " ".join(f"{key}={_format_label(item, key)}" for key, item in value.items()) or NONE_VALUE
    if _is_none(value):
        return NONE_VALUE
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_none(value: Any) -> bool:
    if isinstance(value, list):
        return not value or (len(value) == 1 and _is_none(value[0]))
    return isinstance(value, str) and value.strip().lower() in ("", NONE_VALUE)


def _parse_table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a table. Write [{name}] on a separate line, with its keys below.")
    return normalize_option_names(value)


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELL_COUNT:
        raise InputError(f"The study has over {MAX_CELL_COUNT:,} cells. Shorten the grid, or split it into several.")
