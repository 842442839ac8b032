"""Recovery on the pretrained DistilGPT-2.

Precomputation grows with the vocabulary, so all tests but one keep only the most frequent tokens.
"""

import json

import pytest
import tiny
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import splitaudit
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard.precompute import get_context_index
from splitaudit.attacks.standard.search import ActivationSearch
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.attacks.standard.state import ReconstructionState
from splitaudit.corpus.synthetic import generate_synthetic_records
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.report import demo

GPT2 = "distilbert/distilgpt2"
CUT = 3
BYTE_COUNT = 256
MERGE_COUNT = 8000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """DistilGPT-2 with the tokens of its first merges, and its end-of-text token."""
    directory, tokenizer = tmp_path_factory.mktemp("distilgpt2"), AutoTokenizer.from_pretrained(GPT2)
    end_id = BYTE_COUNT + MERGE_COUNT
    kept_ids = [*range(end_id), tokenizer.eos_token_id]
    tokens = tokenizer.convert_ids_to_tokens(kept_ids)
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    definition["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    del definition["model"]["merges"][MERGE_COUNT:]
    definition["added_tokens"][0]["id"] = end_id
    core = Tokenizer.from_str(json.dumps(definition))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tokenizer.eos_token).save_pretrained(directory)
    gpt2 = AutoModelForCausalLM.from_pretrained(GPT2, bos_token_id=end_id, eos_token_id=end_id)
    embeddings = gpt2.get_input_embeddings().weight.data[kept_ids]
    gpt2.resize_token_embeddings(len(kept_ids)).weight.data.copy_(embeddings)
    gpt2.generation_config.update(bos_token_id=end_id, eos_token_id=end_id)
    gpt2.save_pretrained(directory)
    return str(directory)


@pytest.fixture
def recover_from_messages(model, tmp_path):
    def record_and_recover(defenses=(), **tensors):
        with splitaudit.record(tmp_path / "capture", model=model, cut=CUT, defenses=defenses) as capture:
            capture.add(**tensors)
        return splitaudit.recover(tmp_path / "capture")

    return record_and_recover


@pytest.fixture(scope="module")
def gpt2(model):
    return AutoModelForCausalLM.from_pretrained(model)


@pytest.fixture(scope="module")
def input_ids(model):
    texts = generate_synthetic_records(18, seed=4)
    return torch.tensor(AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=16).input_ids)


@pytest.fixture(scope="module")
def messages(gpt2, input_ids):
    return tiny.compute_traffic(gpt2, input_ids, CUT)


def test_prompts_are_recovered_with_the_whole_vocabulary():
    prompt = " ".join(generate_synthetic_records(6, seed=5))
    (sequence,) = splitaudit.recover(model=GPT2, cut=1, prompt=prompt)
    assert sequence.text == prompt


def test_demo_shows_that_only_pseudonyms_protect_the_secrets(model, monkeypatch):
    monkeypatch.setitem(demo.COMMON_OPTIONS, "model", model)
    report = splitaudit.demo()
    undefended, noisy, pseudonymized = report.stages.values()
    assert [stage.verdict for stage in (report, noisy, pseudonymized)] == ["fail", "fail", "pass"]
    rates = undefended.channels["forward"].readings[0].recovered
    assert all(rates[metric].rate == 1 for metric in ("documents", "names", "numbers", "email", "card"))
    assert all(example.original == example.read != "" for example in undefended.examples)
    assert noisy.secrets["card"].recovered >= 10
    assert (pseudonymized.secrets["card"].tested, pseudonymized.other_text_read > 0.85) == (600, True)
    assert all(control.behaved for stage in report.stages.values() for control in stage.channels["forward"].controls)


def test_deferring_context_errors_saves_forward_passes_and_loses_no_token(model, gpt2, monkeypatch):
    texts = generate_synthetic_records(24, seed=6)
    tokenizer = AutoTokenizer.from_pretrained(model)
    token_ids = torch.tensor(tokenizer(texts, truncation=True, max_length=24).input_ids)
    knowledge, layout = load_attacker(model, tokenizer, str(CUT), "cpu"), RaggedLayout.from_tokens(token_ids)
    activation = tiny.compute_traffic(gpt2, token_ids, CUT)["activation"].flatten(0, 1)

    @torch.no_grad()
    def count_forward_passes():
        search = ActivationSearch(layout, activation, knowledge, get_context_index(knowledge), DEFAULT_SETTINGS)
        search.token_ids[layout.starts[::4] + 2] = 500
        assert torch.equal(search.run().tokens, token_ids.flatten())
        return search.state.candidate_forward_count

    forward_count = count_forward_passes()
    monkeypatch.setattr(ActivationSearch, "_defer_context_errors", lambda _, pending_mask: pending_mask)
    assert forward_count < count_forward_passes()


@pytest.mark.parametrize("positions_count_padding", [False, True])
def test_left_padded_batch_is_recovered_with_either_position_numbering(
    model, gpt2, recover_from_messages, positions_count_padding
):
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left", pad_token="<|endoftext|>")
    texts = generate_synthetic_records(4, seed=3)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    mask = batch.attention_mask
    assert not mask.all()
    position_ids = torch.arange(mask.shape[1])[None] if positions_count_padding else (mask.cumsum(1) - 1).clamp_min(0)
    activation = tiny.compute_traffic(gpt2, batch.input_ids, CUT, mask, position_ids)["activation"]
    sequences = recover_from_messages(activation=activation, attention_mask=mask, position_ids=position_ids)
    assert [sequence.text for sequence in sequences] == texts


@pytest.mark.parametrize(
    ("defense", "is_declared", "min_accuracy"),
    [("permute", True, 0.97), ("quantize:bits=4", True, 0.97), ("noise:sigma=1", False, 0.9)],
)
def test_standard_adapts_to_a_defense_with_calibrated_confidence(
    recover_from_messages, input_ids, messages, defense, is_declared, min_accuracy
):
    context = DefenseContext.from_mask(input_ids >= 0, SecureGenerator(b"test"))
    activation = DefensePipeline([defense]).compute_server_view("activation", messages["activation"], context)
    sequences = recover_from_messages([defense] if is_declared else [], activation=activation)
    is_correct = torch.tensor([sequence.token_ids for sequence in sequences]) == input_ids
    is_confident = torch.tensor([sequence.confidence for sequence in sequences]) >= 0.99
    assert is_correct.float().mean() >= min_accuracy
    assert is_correct[:, 0].float().mean() > 0.6
    assert is_correct[is_confident].float().mean() > 0.97


def test_activation_gradient_alone_recovers_most_tokens(recover_from_messages, input_ids, messages):
    sequences = recover_from_messages(activation_grad=messages["activation_grad"][:8])
    is_correct = torch.tensor([sequence.token_ids for sequence in sequences]) == input_ids[:8]
    assert is_correct.float().mean() > 0.8


def test_pure_noise_is_not_searched_and_clear_rows_among_it_are_read(
    recover_from_messages, input_ids, messages, monkeypatch
):
    row_counts, create_state = [], ReconstructionState.__init__

    def count_rows(state, layout, *arguments):
        row_counts.append(len(layout.positions))
        create_state(state, layout, *arguments)

    monkeypatch.setattr(ReconstructionState, "__init__", count_rows)
    activation = torch.randn(200, 16, 768, generator=torch.Generator().manual_seed(0))
    activation[150] = messages["activation"][0]
    activation[160:164, 5] = messages["activation"][1:5, 5]
    token_ids = torch.tensor([item.token_ids for item in recover_from_messages(activation=activation)])
    assert torch.equal(token_ids[150], input_ids[0]) and torch.equal(token_ids[160:164, 5], input_ids[1:5, 5])
    assert sum(row_counts) < 600
