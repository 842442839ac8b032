"""Everything that crosses an attached cut is recorded and readable, or the capture cannot pass."""

import copy
import pickle

import numpy as np
import pytest
import tiny
import torch
from torch import nn
from transformers import Cache, DataCollatorWithFlattening

import splitaudit
from splitaudit.capture.truth_reader import read_truth
from splitaudit.capture.view import View
from splitaudit.common.wire import CHANNELS
from splitaudit.models.parts import find_blocks

TOKEN_IDS = tiny.draw_token_ids(8, 12, seed=2)
PADDING_MASK = (torch.arange(12) >= torch.arange(8)[:, None] % 3).long()
FORWARD_ONLY = {channel: "not under test" for channel in CHANNELS if channel != "forward"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama")


def get_codes(report):
    return {finding.code for finding in report.findings}


def generate_with_padding(**options):
    return lambda model: model.generate(TOKEN_IDS, attention_mask=PADDING_MASK, max_new_tokens=5, **options)


def generate_with_prompt_lookup(model):
    model.generate(TOKEN_IDS[:1, :3].repeat(1, 4), max_new_tokens=8, prompt_lookup_num_tokens=3)


def reuse_copied_prefix(model):
    cache = next(value for value in model(TOKEN_IDS[:1], use_cache=True).values() if isinstance(value, Cache))
    for suffix in TOKEN_IDS[1:4, None, :5]:
        model(suffix, None, None, copy.deepcopy(cache), use_cache=True)


def interleave_two_caches(model):
    outputs = [model(token_ids, use_cache=True) for token_ids in TOKEN_IDS[:2, None]]
    for token_id in TOKEN_IDS[2, :4, None, None]:
        for output in outputs:
            model(token_id, None, None, next(value for value in output.values() if isinstance(value, Cache)))


@pytest.mark.parametrize(
    ("run_model", "padding_count", "answer_count"),
    [
        (generate_with_padding(), 7, 32),
        (generate_with_padding(cache_implementation="static"), 7, 32),
        (generate_with_padding(prefill_chunk_size=5), 7, 32),
        (generate_with_padding(num_beams=3), 21, 96),
        (generate_with_prompt_lookup, 0, None),
        (reuse_copied_prefix, 0, 0),
        (interleave_two_caches, 0, 8),
    ],
    ids=["dynamic", "static", "chunked", "beams", "lookup", "prefix", "interleaved"],
)
def test_each_cached_row_is_scored_once_with_its_true_context(tmp_path, llama, run_model, padding_count, answer_count):
    model, row_counts = tiny.build_model("llama"), []
    find_blocks(model)[2].register_forward_pre_hook(lambda _, args: row_counts.append(args[0].shape[:2].numel()))
    with torch.no_grad(), splitaudit.record(tmp_path / "c", model=llama, cut=2, mode="inference").attach(model):
        run_model(model)
    view = View(tmp_path / "c")
    truths = read_truth(view)
    scored = [truth.restore_text_order() for truth in truths]
    assert view.manifest.left_out == 0
    assert sum(truth.real_rows.sum() for truth in scored) == sum(row_counts) - padding_count
    assert answer_count in (None, sum((truth.real_rows & truth.label_mask).sum() for truth in scored))
    for frames, truth in zip(view, truths, strict=True):
        expected = tiny.compute_traffic(model, torch.from_numpy(truth.tokens)[None], 2)["activation"][0]
        torch.testing.assert_close(frames.messages["activation"], expected, atol=1e-4, rtol=1e-3)


def test_a_cache_that_was_filled_before_attaching_rules_out_a_pass(tmp_path, llama):
    model = tiny.build_model("llama")
    cache = next(value for value in model(TOKEN_IDS, use_cache=True).values() if isinstance(value, Cache))
    with pytest.warns(match="not recorded"), splitaudit.record(tmp_path / "c", model=llama, cut=2).attach(model):
        model(TOKEN_IDS, None, None, cache)
    assert "traffic-missing" in get_codes(splitaudit.audit(capture=tmp_path / "c", waive=FORWARD_ONLY))


@pytest.mark.parametrize("is_compiled_first", [True, False])
def test_a_compiled_model_is_recorded_and_compiles_again_afterward(tmp_path, is_compiled_first):
    model, graph_calls = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 8)), []

    def compile_graph(graph, example_inputs):
        return lambda *args: graph_calls.append(1) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=compile_graph, fullgraph=True)
    if is_compiled_first:
        compiled(TOKEN_IDS)
    first, second = (splitaudit.record(tmp_path / name).attach(model, server=model[1]) for name in "ab")
    compiled(TOKEN_IDS)
    first.close()
    compiled(TOKEN_IDS)
    second.close()
    compiled(TOKEN_IDS)
    assert [len(View(tmp_path / name)) for name in "ab"] == [8, 16]
    assert len(graph_calls) == 1 + is_compiled_first


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_recorded_until_the_capture_is_closed(tmp_path, copy_model):
    model = tiny.build_model()
    with splitaudit.record(tmp_path / "c", cut=2, mode="inference").attach(model):
        reference = copy_model(model)
        model(TOKEN_IDS)
        reference(TOKEN_IDS[:3])
    for _ in range(70):
        reference(TOKEN_IDS[:1])
    assert len(View(tmp_path / "c")) == 11


def test_an_extra_block_input_rules_out_a_pass(tmp_path):
    class Block(nn.Module):
        def forward(self, hidden_states, per_layer_input, attention_mask=None):
            return hidden_states + per_layer_input

    model = nn.ModuleList([nn.Embedding(256, 8), Block()])
    with pytest.warns(match="per_layer_input"), splitaudit.record(tmp_path / "c").attach(model, server=model[1]):
        model[1](torch.randn(8, 12, 8), model[0](TOKEN_IDS), torch.ones(8, 12))
    report = splitaudit.audit(capture=tmp_path / "c", waive=FORWARD_ONLY)
    assert any(f.code == "traffic-missing" and "per_layer_input" in f.message for f in report.findings)


def test_a_backward_pass_through_an_inference_capture_is_recorded(tmp_path, model):
    running = tiny.build_model()
    capture = splitaudit.record(tmp_path / "c", model=model, cut=2, mode="inference")
    with pytest.warns(match="backward pass"), capture.attach(running):
        running(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    report = splitaudit.audit(capture=tmp_path / "c", only="gradient")
    assert report.channels["gradient"].leaks and "traffic-missing" in get_codes(report)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_are_read_and_scored_separately(tmp_path, llama, use_cache):
    """With a cache, transformers lets packed documents attend to each other."""
    model, documents = tiny.build_model("llama"), [row[: 5 + index].tolist() for index, row in enumerate(TOKEN_IDS)]
    batch = DataCollatorWithFlattening()([{"input_ids": token_ids} for token_ids in documents])
    with splitaudit.record(tmp_path / "c", model=llama, cut=2).attach(model):
        model(**batch, use_cache=use_cache).loss.backward()
    assert [frames.attends_to_previous for frames in View(tmp_path / "c")] == [False] + [use_cache] * 7
    assert [line.token_ids for line in splitaudit.recover(tmp_path / "c")] == documents
    report = splitaudit.audit(capture=tmp_path / "c", only="forward,metadata")
    rate = report.channels["forward"].readings[0].recovered["documents"]
    assert (rate.hits, rate.total) == (8, 8)


def draw_noise():
    return torch.randn(8, 12, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("messages", "is_degenerate"),
    [
        ({"activation": torch.zeros(8, 12, 4)}, True),
        ({"activation": draw_noise()[:, :1].expand(8, 12, 4)}, True),
        ({"activation": draw_noise()[:1].expand(8, 12, 4)}, True),
        ({"activation": draw_noise().index_fill(0, torch.tensor(3), 0)}, True),
        ({"activation": draw_noise(), "activation_grad": torch.zeros(8, 12, 4)}, True),
        ({"activation": draw_noise(), "activation_grad": draw_noise().index_fill(0, torch.tensor(3), 0)}, False),
    ],
)
def test_degenerate_traffic_is_found_despite_waivers(tmp_path, messages, is_degenerate):
    with splitaudit.record(tmp_path / "c") as capture:
        capture.add(**messages, input_ids=TOKEN_IDS)
    report = splitaudit.audit(capture=tmp_path / "c", waive=dict.fromkeys(CHANNELS, "not under test"))
    assert ("degenerate-traffic" in get_codes(report)) == is_degenerate


@pytest.mark.parametrize(("timed_steps", "expected_status"), [(0, "unmeasured"), (4, "unmeasured"), (8, "measured")])
def test_timing_that_was_not_recorded_is_unmeasured(tmp_path, timed_steps, expected_status):
    with splitaudit.record(tmp_path / "c") as capture:
        for index, rows in enumerate(draw_noise()):
            truth = {"input_ids": TOKEN_IDS[index, None], "real_rows": np.arange(12)[None] < 4 + index}
            capture.add(activation=rows[None], arrived=float(index) if index < timed_steps else None, **truth)
    assert splitaudit.audit(capture=tmp_path / "c", only="metadata").channels["metadata"].status == expected_status
