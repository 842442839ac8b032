"""Sweeps of a tiny model in this process: results, recommendations and the output directory."""

import logging

import pytest
import tiny
from sweep_files import read_csv_rows

import splitaudit
from splitaudit import InputError
from splitaudit.simulation import target
from splitaudit.sweeps import sweep as sweep_module
from splitaudit.sweeps.cell import CellOutput


def read_deterministic_lines(run_directory):
    """Return the lines of report.json, without the timings and the protocol hash."""
    lines = (run_directory / "report.json").read_text().splitlines()
    return [line for line in lines if not line.lstrip().startswith(('"seconds', '"finished', '"protocol'))]


def test_sweep_writes_a_csv_row_and_a_sealed_report_for_each_cell(write_study, tmp_path):
    grid = {"cut": ["1:3", "2:4"], "defense": ["none", "noise:sigma=30"]}
    result = splitaudit.sweep(write_study(grid, seeds=2, tune="server", steps=2), out=tmp_path / "out")
    csv_rows = read_csv_rows(tmp_path / "out")
    assert [(row["cut"], row["defense"], row["seed"]) for row in csv_rows] == [
        (cut, defense, seed) for cut in grid["cut"] for defense in grid["defense"] for seed in "01"
    ]
    assert all((float(row["leak"]) > 50) == (row["defense"] == "none") for row in csv_rows)
    assert len({row["all_local_loss"] for row in csv_rows}) == 2
    assert all(30 < float(row["server_share"]) < 50 for row in csv_rows)
    assert result.recommended is None and result.summary.startswith("No configuration is shown to pass. 2 of 4")
    assert splitaudit.verify(tmp_path / "out" / csv_rows[0]["folder"]).ok
    assert not list((tmp_path / "out").rglob("*.capture"))
    page = (tmp_path / "out" / "results.html").read_text()
    assert page.count("<svg") == 2 and "all local" in page and "partial R²" in page and "//" not in page


@pytest.mark.parametrize("options", [{"defense": ["mixup"]}, {"tune": "lora", "attacker_model": "trained"}])
@pytest.mark.filterwarnings("error:constrained_layout not applied")
def test_cells_that_share_a_training_run_train_once_and_equal_standalone_audits(
    write_study, run_options, tmp_path, monkeypatch, options
):
    trained_defenses = []
    run_training_steps = target.run_training_steps

    def record_training(*arguments):
        trained_defenses.append(arguments[2].defense_specs)
        return run_training_steps(*arguments)

    monkeypatch.setattr(target, "run_training_steps", record_training)
    # Consecutive cells differ in the sample size, and then in the attack.
    variants = """
    variant = [
        { attack = "ridge-beam:candidates=2", documents = 12 },
        { attack = "ridge-beam:candidates=2", documents = 16 },
        { attack = "standard", documents = 16 },
    ]
    """
    options = options | {"steps": 3}
    last_cell = splitaudit.sweep(write_study({}, variants, only=[], **options), out=tmp_path / "out").cells[-1]
    assert trained_defenses.count(options.get("defense", [])) == 1
    splitaudit.audit(**run_options | options, out=tmp_path / "standalone")
    cell_directory = tmp_path / "out" / "cells" / last_cell.id
    assert read_deterministic_lines(cell_directory) == read_deterministic_lines(tmp_path / "standalone")


def test_failed_cell_is_recorded_and_retried_on_resume(write_study, defense_file, tmp_path):
    path = write_study({"cut": ["1:3", 9], "defense": ["none", f"{defense_file}:Raises"]}, steps=1)
    result = splitaudit.sweep(path, out=tmp_path / "out")
    csv_rows = read_csv_rows(tmp_path / "out")
    assert [row["status"] for row in csv_rows] == ["done", "failed", "failed", "failed"]
    assert all(row["error"] and not row["verdict"] and not row["leak"] for row in csv_rows[1:])
    assert [system.standing for system in result.systems] == ["fail", "error", "error", "error"]
    assert "failed to run" in result.summary
    defense_file.write_text("class Raises:\n    def apply(self, rows, context):\n        return rows")
    resumed = splitaudit.sweep(path, out=tmp_path / "out")
    assert [bool(cell.error) for cell in resumed.cells] == [False, False, True, True]
    with pytest.raises(InputError, match=r"(?s)Every cell failed.*out of range"):
        splitaudit.sweep(write_study({"cut": [9]}), out=tmp_path / "other")


def test_cell_that_failed_while_another_attack_crashed_is_retried(write_study, tmp_path, monkeypatch):
    path = write_study({"cut": ["1:3"]}, steps=0, attack=["standard", "ridge-beam"])
    with monkeypatch.context() as patch:
        patch.setattr("splitaudit.attacks.ridge_beam.RidgeBeam._predict_tokens", lambda *_: 1 / 0)
        (cell,) = splitaudit.sweep(path, out=tmp_path / "out").cells
    assert cell.verdict == "fail" and "attack-failed" in cell.findings
    (cell,) = splitaudit.sweep(path, out=tmp_path / "out").cells
    assert "attack-failed" not in cell.findings and "forward/ridge-beam/tokens" in cell.figures


def test_resume_is_refused_after_the_model_declared_by_a_capture_changes(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    ids = tiny.draw_token_ids(16, 8)
    with splitaudit.record(tmp_path / "c", model=model, cut=2) as capture:
        capture.add(activation=tiny.compute_traffic(tiny.build_model(), ids, 2)["activation"], input_ids=ids)
    path = tmp_path / "study.toml"
    path.write_text(f"capture = '{tmp_path}/c'\n[grid]\nonly = ['forward']")
    assert splitaudit.sweep(path, out=tmp_path / "out").cells[0].verdict == "fail"
    tiny.save_model(model, seed=1)
    with pytest.raises(InputError, match="other options or files"):
        splitaudit.sweep(path, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("should_fail", "expected"),
    [
        (lambda options: False, "noise:sigma=1"),
        # The cheapest system fails under one attack of the grid, or only on a held-out seed.
        (lambda options: options.defense == ["noise:sigma=1"] and options.attack == ["standard"], "noise:sigma=2"),
        (lambda options: options.defense == ["noise:sigma=1"] and options.seed == 3, "noise:sigma=2"),
        (lambda options: not options.only, None),
    ],
)
def test_sweep_recommends_the_cheapest_system_that_passes_on_held_out_seeds(
    write_study, tmp_path, monkeypatch, should_fail, expected
):
    def run_fake_cell(task, *_):
        verdict = "fail" if should_fail(task.options) else "inconclusive" if task.options.only else "pass"
        metrics = task.result.figures | {"leak": 0.1, "added_loss": int(task.options.defense[0][-1]) / 10}
        findings = ["partial-audit"] if verdict == "inconclusive" else []
        result = task.result.model_copy(update={"verdict": verdict, "findings": findings, "figures": metrics})
        return CellOutput(result, {})

    monkeypatch.setattr(sweep_module, "run_cell", run_fake_cell)
    grid = {"defense": ["noise:sigma=2", "noise:sigma=1"], "attack": ["ridge-beam", "standard"]}
    result = splitaudit.sweep(write_study(grid, seeds=2), out=tmp_path / "out")
    assert (result.recommended and result.recommended.labels["defense"]) == expected
    assert len(read_csv_rows(tmp_path / "out")) == 8
    assert {row["seed"] for row in read_csv_rows(tmp_path / "out", "confirmation.csv")} == {"2", "3"}
    conclusive_statuses = [system.standing for system in result.systems if system.standing in ("pass", "fail")]
    assert conclusive_statuses[-1] == ("pass" if expected == "noise:sigma=1" else "fail")
    # A confirmation that failed still counts after the grid has grown beyond its seeds.
    resumed = splitaudit.sweep(write_study(grid | {"seed": [0, 10]}, seeds=2), out=tmp_path / "out")
    assert (resumed.recommended and resumed.recommended.labels["defense"]) == expected


def test_sweep_notes_report_the_cells_that_truncated_text(write_study, tmp_path):
    result = splitaudit.sweep(write_study({"length": ["none", 8, 100]}, steps=0), out=tmp_path / "out")
    assert [(cell.usage.length, cell.usage.cut_short) for cell in result.cells] == [(None, 0), (8, 16), (100, 0)]
    (note,) = [note for note in result.notes if "truncated" in note]
    assert "8 tokens (`length`) in 1 of 3 cells, up to 16 in one cell" in note
    assert "truncated to 8 tokens" in (tmp_path / "out" / "results.html").read_text()


@pytest.mark.parametrize("name", ["results.csv", "confirmation.csv", "results.html", "results.json"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_sweep_never_replaces_a_foreign_file_with_a_result_name(write_study, tmp_path, name, is_resumed):
    path = write_study({}, steps=0)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    if is_resumed:
        splitaudit.sweep(path, out=output_directory)
    (output_directory / name).write_text("written by another tool")
    with pytest.raises(InputError, match=f"{name} was not written by this sweep"):
        splitaudit.sweep(path, out=output_directory)
    assert (output_directory / name).read_text() == "written by another tool"
    (output_directory / name).unlink()
    assert splitaudit.sweep(path, out=output_directory).cells[0].verdict == "fail"


def test_rerun_of_a_cell_preserves_user_files(write_study, tmp_path):
    path = write_study({}, steps=0)
    output_directory = tmp_path / "out"
    cell_directory = output_directory / "cells" / splitaudit.sweep(path, out=output_directory).cells[0].id
    added_paths = [
        directory / name
        for directory in (output_directory, output_directory / "cells", cell_directory)
        for name in ("notes.txt", "private/notes.txt", "private/scratch/notes.txt")
    ]
    for added_path in [*added_paths, cell_directory / "report.html"]:
        added_path.parent.mkdir(parents=True, exist_ok=True)
        added_path.write_text("notes")
    (cell_directory / "cell.json").unlink()
    splitaudit.sweep(path, out=output_directory)
    assert {path.read_text() for path in [*added_paths, cell_directory / "earlier/1/report.html"]} == {"notes"}
    assert "FAIL" in (cell_directory / "report.html").read_text().upper()


def test_control_characters_are_escaped_in_the_log_and_in_every_result(write_study, defense_file, tmp_path, caplog):
    extra_toml = f"""
    "axis\\u001b" = [{{ name = "name\\u001b[2J" }}, {{ defense = "{defense_file}:RaisesControlCharacters" }}]
    [published]
    title = "title\\u001b"
    notes = ["note\\u001b"]
    compare = [{{ title = "C\\u001b", rows = {{ "name\\u001b[2J" = "1" }}, columns = {{ "c\\u001b" = "leak" }} }}]
    """
    with caplog.at_level(logging.INFO, "splitaudit.sweep"):
        result = splitaudit.sweep(write_study({}, extra_toml, steps=0, show_text=True), out=tmp_path / "out")
    assert r"\x1b[2Jcleared" in result.cells[1].error
    assert result.tables[0].rows[0][0] == r"name\x1b[2J"
    files = [(tmp_path / "out" / name).read_text() for name in ("results.csv", "results.html")]
    for text in [*files, "\n".join(caplog.messages)]:
        assert r"name\x1b[2J" in text and "\x1b" not in text


def test_failed_cell_hides_the_exception_message(write_study, defense_file, tmp_path):
    with pytest.raises(InputError, match=r"RuntimeError at user_defenses.py:\d+.*without dashes: show_text"):
        splitaudit.sweep(write_study({}, defense=f"{defense_file}:Raises", steps=0), out=tmp_path / "out")
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"private message" in path.read_bytes()]


def test_labels_are_escaped_and_comparison_tables_match_the_cell_metrics(write_study, tmp_path):
    extra_toml = """
    system = [{ name = "=1+1<script>$x^$", cut = 1 }, { name = "deep", cut = 3 }]
    [published]
    title = "T"
    contrasts = "standard"
    compare = [{ title = "C", rows = { deep = "12", absent = "3" }, columns = { ours = "forward/standard/tokens" } }]
    """
    result = splitaudit.sweep(write_study({}, extra_toml, steps=0), out=tmp_path / "out")
    assert read_csv_rows(tmp_path / "out")[0]["system"].startswith("'=")
    assert "<script>" not in (tmp_path / "out" / "results.html").read_text()
    comparison, contrasts = result.tables
    shallow, deep = (cell.figures["forward/standard/tokens"] for cell in result.cells)
    assert comparison.rows == [["deep", "12", f"{deep:.2f}"]]
    assert float(contrasts.rows[0][1].split()[0]) == pytest.approx(deep - shallow, abs=1)
