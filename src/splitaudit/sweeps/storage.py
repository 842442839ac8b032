"""A sweep's output directory. It replaces or deletes only files that it wrote, and that nobody has changed since."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from splitaudit.common.errors import InputError
from splitaudit.common.files import create_private_directory, write_file
from splitaudit.common.ownership import create_archive_directory, path_exists
from splitaudit.common.run_directory import compute_sha256
from splitaudit.results.schema import Report
from splitaudit.sweeps.cell import CellOutput
from splitaudit.sweeps.outputs import render_csv_files, render_sweep_page
from splitaudit.sweeps.results import CellResult, Sweep

RESULTS_FILE = "results.json"
CELL_FILE = "cell.json"
_PAGE_FILE = "results.html"
_HASHES_FILE = "results.hashes.json"
_RENDERED_FILES = ("results.csv", "confirmation.csv", _PAGE_FILE)
_PAGE_SIGNATURE = b'<p class="quiet">splitaudit: '


class _Hashes(BaseModel):
    """The SHA-256 of each rendered file, by name. Unlike a modification time, it survives a copy of the directory."""

    sha256: dict[str, str]


class SweepStore:
    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory

    def read_results(self) -> Sweep | None:
        """Return the stored result, if there is one. Raises InputError if the file is not a sweep's."""
        path = self.directory / RESULTS_FILE
        try:
            return Sweep.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError as error:
            raise _make_foreign_file_error(path) from error

    def check_ownership(self) -> None:
        """Raise InputError if writing the results would replace a file that this sweep did not write."""
        hashes = self._read_hashes(self.read_results())
        for name in _RENDERED_FILES:
            path = self.directory / name
            if path_exists(path) and (path.is_symlink() or compute_sha256(path) != hashes.get(name)):
                raise _make_foreign_file_error(path)

    def remove_rendered_files(self) -> None:
        """Prevent stale files after an interruption. results.json remains, as the next run is checked against it."""
        self.check_ownership()
        for name in _RENDERED_FILES:
            (self.directory / name).unlink(missing_ok=True)

    def write_results(self, sweep: Sweep) -> None:
        """Write the hashes first, so that every rendered file that exists after a kill has its hash."""
        files = render_csv_files(sweep) | {_PAGE_FILE: render_sweep_page(sweep)}
        self.remove_rendered_files()
        write_file(self.directory / _HASHES_FILE, _Hashes(sha256=_hash_contents(files)).model_dump_json(), 0o644)
        for name, content in (files | {RESULTS_FILE: sweep.model_dump_json()}).items():
            write_file(self.directory / name, content, 0o644)

    def read_finished_cell(self, cell_id: str) -> CellResult | None:
        """Return None for a cell that is absent, corrupt or failed to run, so that it is run again."""
        cell_directory = self.directory / "cells" / cell_id
        cell = _read_cell(cell_directory / CELL_FILE)
        if not cell or cell.error or cell.id != cell_id:
            return None
        report_path = cell_directory / "report.json"
        if "usage" not in cell.model_fields_set and report_path.is_file():
            cell.usage = Report.model_validate_json(report_path.read_bytes()).setup.documents
        return cell

    def read_finished_cells(self) -> Iterator[CellResult]:
        for path in sorted(self.directory.glob(f"cells/*/{CELL_FILE}")):
            if cell := self.read_finished_cell(path.parent.name):
                yield cell

    def write_cell(self, output: CellOutput) -> None:
        """Write cell.json last, so that a cell that has one is complete.

        Other files in the cell's directory stay. One that has the name of a new file moves to `earlier/N` there.
        """
        cell_directory = self.directory / "cells" / output.result.id
        create_private_directory(cell_directory / "private")
        names = list(output.files)
        if not _read_cell(cell_directory / CELL_FILE):
            names.append(CELL_FILE)
        _archive_files(cell_directory, [name for name in names if path_exists(cell_directory / name)])
        for name, (content, mode) in output.files.items():
            (cell_directory / name).parent.mkdir(mode=0o700, exist_ok=True)
            write_file(cell_directory / name, content, mode)
        write_file(cell_directory / CELL_FILE, output.result.model_dump_json(), 0o644)

    def _read_hashes(self, stored_sweep: Sweep | None) -> dict[str, str]:
        path = self.directory / _HASHES_FILE
        if path.exists():
            try:
                return _Hashes.model_validate_json(path.read_bytes()).sha256
            except ValidationError as error:
                raise _make_foreign_file_error(path) from error
        if not stored_sweep:
            return {}
        # A sweep that was stored without hashes. Its CSV files can be rendered again from results.json,
        # but its page depends on the matplotlib version.
        hashes = _hash_contents(render_csv_files(stored_sweep))
        page_path = self.directory / _PAGE_FILE
        if page_path.is_file() and _PAGE_SIGNATURE in page_path.read_bytes():
            hashes[_PAGE_FILE] = compute_sha256(page_path)
        return hashes


def _read_cell(path: Path) -> CellResult | None:
    try:
        return CellResult.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError:
        return None


def _archive_files(directory: Path, names: list[str]) -> None:
    if not names:
        return
    archive_directory = create_archive_directory(directory)
    for name in names:
        (archive_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).rename(archive_directory / name)


def _hash_contents(files: dict[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(content.encode()).hexdigest() for name, content in files.items()}


def _make_foreign_file_error(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by this sweep, or has changed since, and would be replaced. "
        "Move it out of that directory, or choose another --out."
    )
