import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import splitaudit
from splitaudit import InputError
from splitaudit.config.registry import get_spec_name, list_plugins
from splitaudit.config.toml import read_toml
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.report.terminal import print_table
from splitaudit.sweeps import catalog
from splitaudit.sweeps.catalog import CATALOG_PATH, Catalog, SettingSearch


def test_catalog_has_a_valid_entry_for_every_defense_of_the_whole_text_outside_the_latent_system():
    specs = []
    for entry in Catalog(**read_toml(CATALOG_PATH)).entries.values():
        specs += entry.published
        if search := entry.search:
            specs += [search.find_strongest(lambda spec, holds=holds: holds, 3) for holds in (False, True)]
    for spec in specs:
        DefensePipeline([spec])
    assert list_plugins("defense").keys() - set(map(get_spec_name, specs)) == {
        "latent",
        "decoys",
        "leaky-decoys",
        "pseudonymize",
    }


@given(st.floats(0.5, 200), st.booleans())
def test_search_ends_near_the_limit_on_the_side_that_holds(limit, rises):
    search = SettingSearch(spec="{}", weak=1 if rises else 100, strong=100 if rises else 1)
    value = float(search.find_strongest(lambda spec: (float(spec) <= limit) == rises, 6))
    assert value == pytest.approx(min(100, max(1, limit)), rel=0.08)
    assert not 1 < limit < 100 or (value <= limit) == rises


def test_catalog_ranks_published_and_strongest_settings_and_resumes(model, data, tmp_path, monkeypatch):
    options = {"model": model, "cut": 2, "data": data, "entry": ["topk", "MID", "flip-signs"], "out": tmp_path}
    sweep = splitaudit.reproduce("catalog", **options)
    (table,) = sweep.tables
    rows = {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}
    assert rows.pop("flip-signs (published)")["added nats"] == ""
    assert rows.keys() == {f"{name} ({kind})" for name in ("topk", "mid") for kind in ("published", "strongest")}
    assert rows["topk (strongest)"]["setting"] == "topk:fraction=0.02"
    token_rates = [float(row["ours: tokens"]) for row in rows.values()]
    assert token_rates == sorted(token_rates)
    assert float(rows["mid (published)"]["ours: tokens"]) > 95 and rows["mid (published)"]["claim"]
    assert "5 of 5 settings hold the utility gate" in sweep.summary
    assert "topk:fraction=0.02" in (tmp_path / "results.html").read_text()
    console = Console(record=True, width=80)
    print_table(table, console)
    assert re.search(r"topk:fraction=0.02 +[\d.]+ +[\d.]+ +[+-]\d\.\d\d *\n", console.export_text())
    monkeypatch.delattr(catalog, "run_baseline_system")
    assert splitaudit.reproduce("catalog", **options).cells == sweep.cells


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("catalog", {"entry": "santxet"}, "santext"),
        ("catalog", {"model": "gpt2"}, "--model and --cut together"),
        ("recovery", {"entry": "topk"}, "go with the study catalog"),
    ],
)
def test_invalid_catalog_options_write_nothing(data, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        splitaudit.reproduce(name, data=data, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
