"""The parts of a sweep that run no audit: study files, cell ids, time estimates and statistics."""

from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit import InputError
from splitaudit.config.options import REPRODUCTIONS
from splitaudit.stats.variance import compute_partial_r2, compute_permutation_p_value, compute_prediction_gain
from splitaudit.sweeps.design import PUBLISHED_STUDY_DIRECTORY, read_study
from splitaudit.sweeps.estimates import CELL_OVERHEAD_SECONDS, estimate_cell_seconds
from splitaudit.sweeps.plots import compute_pareto_frontier
from splitaudit.sweeps.sweep import Sweeper


def test_cells_default_to_a_fixed_sample_and_untruncated_documents(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(
        "model = 'm'\ndata = 'd'\ncut = 1\n[grid]\n"
        "system = [{}, { steps = 0 }, { documents = 5, length = 9 }, { preset = 'helpful-decoys' }]"
    )
    samples = [(cell.options.documents, cell.options.steps, cell.options.length) for cell in read_study(path).cells]
    assert samples == [(256, 128, None), (256, 0, None), (5, 128, 9), (3600, 1000, 16)]
    path.write_text("capture = 'c'")
    assert read_study(path).cells[0].options.documents is None


def test_frontier_example_sets_length_32():
    cells = read_study(Path(__file__).parents[2] / "examples" / "frontier.toml").cells
    assert {cell.options.length for cell in cells} == {32}


def test_time_estimate_is_proportional_to_untruncated_document_length(write_study, tmp_path):
    estimates = []
    for word_count in (20, 200):
        (tmp_path / "text.txt").write_text("".join(f"{index} {'word ' * word_count}\n" for index in range(20)))
        sweeper = Sweeper(read_study(write_study({}, data=tmp_path / "text.txt", steps=0)), tmp_path / "out", None)
        count_weights = sweeper.task_factory.count_weights
        (seconds,) = estimate_cell_seconds([sweeper.tasks], sweeper.texts, count_weights, is_remote=False).values()
        estimates.append(seconds - CELL_OVERHEAD_SECONDS)
    assert estimates[1] / estimates[0] == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("source", ["data", "capture", "capture with attacker_model"])
@pytest.mark.parametrize("change", ["vocabulary", "chat_template"])
def test_cell_ids_change_with_the_tokenizer(tmp_path, data, model, source, change):
    # A local directory is not a revision, although the Hugging Face cache has a directory of this name too.
    target_model = tiny.save_model(tmp_path / "snapshots" / "latest")
    with splitaudit.record(tmp_path / "capture", model=target_model, cut=2) as capture:
        capture.add(activation=np.ones((2, 4, tiny.WIDTH), np.float32), input_ids=tiny.draw_token_ids(2, 4))
    path = tmp_path / "study.toml"
    path.write_text(
        {
            "data": f"model = '{target_model}'\ncut = 2\ndata = '{data}'",
            "capture": f"capture = '{capture.path}'",
            "capture with attacker_model": f"capture = '{capture.path}'\nattacker_model = '{model}'",
        }[source]
    )

    def plan_cell():
        return Sweeper(read_study(path), tmp_path / "out", None).tasks[0].result

    before = plan_cell()
    assert plan_cell() == before
    tokenizer = tiny.build_tokenizer()
    if change == "vocabulary":
        tokenizer.add_tokens(["added"])
    else:
        tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(target_model)
    after = plan_cell()
    assert after.id != before.id and after.system != before.system


def test_error_message_explains_where_a_study_sets_the_option(write_study, tmp_path):
    with pytest.raises(InputError, match=r"Lower --length.*keys of the study file, written without dashes: length"):
        splitaudit.sweep(write_study({}, short="skip", length=100), out=tmp_path / "out")
    with pytest.raises(InputError, match=r"fixed options. To change steps, copy .*recovery.toml"):
        read_study(PUBLISHED_STUDY_DIRECTORY / "recovery.toml", data="text.txt", steps=-1)


def test_labels_omit_secret_patterns(write_study):
    (cell,) = read_study(write_study({"secret": ["id=MRN_1234"]})).cells
    assert cell.labels == {"secret": "id"}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"cutt": [1]}, "Did you mean 'cut'"),
        ({"cut": 2}, "needs a list"),
        ({"cut": []}, "needs a list"),
        ({"seeds": [1, 2]}, "above"),
        ({"defense": ["nois"], "steps": [-1]}, r"(?s)'noise'.*--steps"),
        ({"seed": [*range(200)], "steps": [*range(200)]}, "10,000 cells"),
        ({"data": ["nowhere.txt"]}, "no data file"),
    ],
)
def test_invalid_study_is_refused_before_anything_is_written(write_study, tmp_path, grid, message):
    with pytest.raises(InputError, match=message):
        splitaudit.sweep(write_study(grid), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", REPRODUCTIONS)
def test_published_rows_of_each_reproduction_match_its_cell_labels(name):
    small, paper = (
        read_study(PUBLISHED_STUDY_DIRECTORY / f"{name}.toml", scale, data="text.txt") for scale in ("small", "paper")
    )
    assert len(small.cells) <= len(paper.cells)
    assert {cell.options.length for cell in small.cells + paper.cells} == {32}
    for table in paper.published.compare:
        for row in table.rows if "{row}" not in str(table.columns) else ():
            assert any({*row.split(", ")} <= {*cell.labels.values()} for cell in paper.cells), row


def test_placement_statistics_detect_only_an_effect_of_the_start():
    noise = np.random.default_rng(0).normal(size=(8, 3, 4))
    by_length = noise + 9 * np.arange(3)[:, None]
    by_start = noise + 9 * np.arange(4)
    assert compute_partial_r2(np.array([[[0, 2]], [[2, 4]]])) == pytest.approx(0.5)
    assert compute_permutation_p_value(by_start) == 1 / 10001 and compute_prediction_gain(by_start) > 0.8
    assert compute_permutation_p_value(by_length) > 0.05 and compute_prediction_gain(by_length) < 0.1
    constant = np.zeros_like(noise)
    assert compute_partial_r2(constant) == 0
    assert compute_permutation_p_value(constant) == 1
    assert compute_prediction_gain(constant) == 0


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_pareto_frontier_equals_the_non_dominated_points(points):
    non_dominated = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)}
    assert compute_pareto_frontier(points) == sorted(non_dominated)
