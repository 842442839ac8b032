import pytest
import tiny
import torch

from splitaudit.attacks.base import Knowledge, Traffic, find_attack, run_attack
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.standard.keyed import first_rows, selection
from splitaudit.attacks.standard.keyed.base import Frames, Hypotheses
from splitaudit.attacks.standard.keyed.beam import BeamSearch
from splitaudit.attacks.standard.keyed.decoding import decode_sequences
from splitaudit.attacks.standard.keyed.gram import RowProducts
from splitaudit.attacks.standard.keyed.predictor import Predictor
from splitaudit.attacks.standard.keyed.reused_keys import remove_permutation
from splitaudit.attacks.standard.keyed.rows import RowDirections, RowMagnitudes
from splitaudit.attacks.standard.keyed.selection import select_invariant
from splitaudit.attacks.standard.keyed.sorted_rows import SortedRows
from splitaudit.attacks.standard.keyed.span import RowSpan
from splitaudit.attacks.standard.keyed.span_drift import fit_span_drift
from splitaudit.capture.view import SequenceTensors
from splitaudit.common.wire import Cut
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.models.lazy_model import LazyModel
from splitaudit.models.parts import ClientModel, ClientPrefix
from splitaudit.models.prefixes import CachedPrefixes, Prefixes, choose_prefixes_class

CUT = 2
TOKEN_IDS = tiny.draw_token_ids(8, 20)
MASK = torch.arange(20) < torch.tensor([20, 20, 17, 20, 14, 20, 20, 19])[:, None]


def build_attacker(family="gpt2"):
    model = tiny.build_model(family).requires_grad_(False)
    return Knowledge(LazyModel(model), tiny.build_tokenizer(), range(CUT, tiny.DEPTH))


@pytest.fixture(scope="module")
def attacker():
    return build_attacker()


@pytest.mark.parametrize("filler_count", [12, 30, 60])
def test_open_wire_with_one_repeated_token_is_not_taken_for_a_key(attacker, filler_count):
    token_ids = torch.nn.functional.pad(TOKEN_IDS, (0, filler_count), value=2)
    rows = ClientPrefix(attacker.model, CUT)(input_ids=token_ids)
    sequences = [SequenceTensors({"activation": frame}, torch.arange(len(frame))) for frame in rows]
    guesses = list(run_attack(find_attack("standard"), sequences, "forward", attacker))
    assert torch.equal(torch.stack([guess.tokens for guess in guesses]), token_ids)
    assert guesses[0].invariant is None


def attack_wire(knowledge, defenses):
    """Return the guesses, and whether each real token is correct and its confidence, in the order of the text."""
    context = DefenseContext.from_mask(MASK, SecureGenerator(b"victim"))
    rows = ClientPrefix(knowledge.model, CUT)(input_ids=TOKEN_IDS)
    wire = DefensePipeline(defenses).compute_server_view("activation", rows, context).bfloat16()
    sequences = [
        SequenceTensors({"activation": frame[mask]}, torch.arange(int(mask.sum())))
        for frame, mask in zip(wire, context.mask, strict=True)
    ]
    guesses = list(run_attack(find_attack("standard"), sequences, "forward", knowledge))
    ordered = [(guess.sort_rows(), length) for guess, length in zip(guesses, MASK.sum(1), strict=True)]
    tokens = torch.cat([guess.tokens[:length] for guess, length in ordered])
    return guesses, tokens == TOKEN_IDS[MASK], torch.cat([guess.confidence[:length] for guess, length in ordered])


@pytest.mark.parametrize(
    ("defenses", "expected_invariant"),
    [
        ([], None),
        (["permute-features:scope=run"], "sorted values"),
        (["permute-features:scope=sequence"], "sorted values"),
        (["permute-features:scope=row"], "sorted values"),
        (["permute-features:scope=row", "permute", "noise:sigma=0.003"], "sorted values"),
        (["permute-features:scope=row", "scale"], "sorted absolute values"),
        (["permute-features:scope=run", "flip-signs:scope=run"], "sorted absolute values"),
        (["flip-signs"], "absolute values"),
        (["flip-signs:scope=run"], "absolute values"),
        (["flip-signs", "permute", "quantize:bits=6"], "absolute values"),
        (["scale"], "absolute values"),
        (["mix-rows"], "span"),
        (["mix-rows:condition=1,added=4", "permute"], "span"),
        (["rotate"], "norms of the rows and the angles"),
    ],
    ids=str,
)
def test_standard_reads_an_undeclared_key_and_names_its_invariant(attacker, defenses, expected_invariant):
    guesses, is_correct, confidence = attack_wire(attacker, defenses)
    assert is_correct.float().mean() >= 0.95
    assert (confidence > 0.99).float().mean() > 0.5
    assert is_correct[confidence > 0.99].all()
    assert expected_invariant in guesses[0].invariant if expected_invariant else guesses[0].invariant is None


def test_standard_reads_tokens_whose_rows_were_withheld(attacker):
    _, is_correct, confidence = attack_wire(attacker, ["shard:gap=1"])
    is_visible = (MASK.cumsum(1) % 2 == 1)[MASK]
    assert is_correct[is_visible].float().mean() > 0.95
    assert is_correct[~is_visible].float().mean() > 0.1
    assert is_correct[confidence > 0.99].all()


def test_pure_noise_matches_no_invariant(attacker):
    guesses, is_correct, confidence = attack_wire(attacker, ["flip-signs", "noise:std=100"])
    assert guesses[0].invariant is None
    assert is_correct.float().mean() < 0.04
    assert confidence.max() < 0.99


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
def test_search_by_invariant_works_with_sliding_windows_and_without_tree_attention(family):
    _, is_correct, _ = attack_wire(build_attacker(family), ["flip-signs"])
    assert is_correct.float().mean() >= 0.99


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_prefixes_match_plain_forward_passes_after_reordering(family):
    model = tiny.build_model(family)
    scorer, full_model = CandidateForward(model, CUT), ClientModel(model, range(0))
    prefixes_class = choose_prefixes_class(
        scorer, lambda cache, **inputs: full_model(lambda rows: rows, cache, **inputs), 20
    )
    assert prefixes_class is (Prefixes if family in ("bloom", "gpt_neo") else CachedPrefixes)
    prefixes, parents = prefixes_class(scorer), torch.tensor([0, 0])
    for position in range(7):
        token_ids = TOKEN_IDS[:2, position].roll(position)
        prefixes.extend(parents, token_ids, torch.tensor([position] * 2))
        parents = torch.tensor([1, 0])
    actual = prefixes.compute_candidate_activations(torch.tensor([1]), TOKEN_IDS[:1, 7:10], torch.tensor([7]))[0]
    input_ids = torch.cat([TOKEN_IDS[1, :7].expand(3, -1), TOKEN_IDS[0, 7:10, None]], 1)
    torch.testing.assert_close(actual, scorer.prefix(input_ids=input_ids)[:, -1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "spec", ["permute-features:scope=run", "permute-features:scope=sequence", "flip-signs:scope=run", "fixed rotation"]
)
def test_reused_key_is_recovered_so_that_most_rows_need_no_search_by_invariant(attacker, monkeypatch, spec):
    token_ids, decoded_counts, run_search = tiny.draw_token_ids(40, 20, seed=1), [], BeamSearch.run
    monkeypatch.setattr(
        BeamSearch, "run", lambda self, *args: decoded_counts.append(len(self.positions)) or run_search(self, *args)
    )
    rows, generator = ClientPrefix(attacker.model, CUT)(input_ids=token_ids), SecureGenerator(b"victim")
    if spec == "fixed rotation":
        wire = rows @ generator.rotation(tiny.WIDTH, tiny.WIDTH)
    else:
        wire = DefensePipeline([spec]).apply("activation", rows, DefenseContext.from_mask(token_ids >= 0, generator))
    traffic = Traffic(RaggedLayout.from_tokens(token_ids), {"activation": wire.flatten(0, 1).bfloat16()})
    with torch.no_grad():
        guess = find_attack("standard")(traffic, attacker)
    assert (guess.tokens == token_ids.flatten()).float().mean() >= 0.99
    assert sum(decoded_counts) <= 10


class FlipEverySign:
    """A user's own key, which declares nothing."""

    def apply(self, rows, context):
        return rows * context.secret.normal_like(rows).sign()


def test_invariant_is_chosen_through_a_declared_class_if_the_traffic_shows_none(attacker):
    frames = Frames.from_sequences(torch.randn(4, 20, tiny.WIDTH, generator=torch.Generator().manual_seed(1)))
    assert select_invariant(frames, attacker) is None
    assert select_invariant(frames, attacker.with_defenses([FlipEverySign()])) is RowMagnitudes


@torch.no_grad()
def test_unmarked_zero_padding_is_not_taken_for_withheld_rows(attacker):
    rows = ClientPrefix(attacker.model, CUT)(input_ids=TOKEN_IDS)
    rows[:, 12:] = 0
    guess = find_attack("standard")(
        Traffic(RaggedLayout.from_tokens(TOKEN_IDS), {"activation": rows.flatten(0, 1)}), attacker
    )
    assert guess.invariant is None
    assert torch.equal(guess.tokens.view_as(TOKEN_IDS)[:, :12], TOKEN_IDS[:, :12])


@torch.no_grad()
def test_mixed_frame_with_more_rows_than_columns_gets_no_confidence(attacker):
    token_ids, generator = tiny.draw_token_ids(tiny.WIDTH + 16, seed=2), SecureGenerator(b"victim")
    frames = [
        generator.rotation(len(ids), len(ids)) @ ClientPrefix(attacker.model, CUT)(input_ids=ids[None])[0]
        for ids in (*TOKEN_IDS[:7], token_ids)
    ]
    sequences = [SequenceTensors({"activation": frame}, torch.arange(len(frame))) for frame in frames]
    *short_guesses, long_guess = run_attack(find_attack("standard"), sequences, "forward", attacker)
    assert torch.equal(torch.stack([guess.tokens for guess in short_guesses]), TOKEN_IDS[:7])
    assert long_guess.confidence.max() < 0.99


@torch.no_grad()
def test_bfloat16_attacker_computes_candidates_in_float32_on_request(model):
    weights = LazyModel.load(model, torch.device("cpu"), torch.bfloat16, Cut.parse(str(CUT)))
    predictor = Predictor(Knowledge(weights, tiny.build_tokenizer(), range(CUT, tiny.DEPTH)), 20)
    predictor.use_float32()
    predictor.reset(1)
    zero = torch.zeros(1, dtype=torch.long)
    expected = ClientPrefix(tiny.build_model(), CUT)(input_ids=TOKEN_IDS[:1, :1])[0]
    torch.testing.assert_close(predictor.extend(zero, TOKEN_IDS[0, :1], zero), expected)


@torch.no_grad()
def test_rotated_row_is_stronger_evidence_if_it_matches_within_float32_noise(attacker):
    rows = ClientPrefix(attacker.model, CUT)(input_ids=TOKEN_IDS)
    invariant, sequences = RowProducts(attacker, Frames.from_sequences(rows)), torch.arange(len(rows))
    first_rows = torch.zeros_like(TOKEN_IDS[:, :1])
    hypotheses = Hypotheses(sequences, TOKEN_IDS[:, :1], first_rows, first_rows + 1, normalize_rows(rows[:, :1]))
    log_errors = invariant.compute_errors(hypotheses, rows[:, 1:2]).log()
    assert (-invariant.get_inverse_temperature(1) * log_errors > 5).all()


@torch.no_grad()
def test_drift_is_learned_from_mixed_rows_and_transfers_to_other_sequences(attacker):
    victim, generator = tiny.build_model(), torch.Generator().manual_seed(0)
    for weights in victim.transformer.h.parameters():
        weights += 0.3 * weights.std() * torch.randn(weights.shape, generator=generator)
    token_ids = tiny.draw_token_ids(48, 8, seed=3)
    rows = ClientPrefix(victim, CUT)(input_ids=token_ids)
    mixed, layout = SecureGenerator(b"victim").rotation(8, 8) @ rows[:40], RaggedLayout.from_tokens(token_ids[:40])
    surrogate = fit_span_drift(layout, mixed.flatten(0, 1), token_ids[:40].flatten(), attacker)
    public_error, surrogate_error = (
        (1 - torch.cosine_similarity(scorer.prefix(input_ids=token_ids[40:]), rows[40:], dim=-1)).mean()
        for scorer in (attacker.scorer, surrogate)
    )
    assert surrogate_error < 0.95 * public_error


@pytest.mark.parametrize("scope", ["run", "sequence"])
@torch.no_grad()
def test_permuted_columns_of_a_drifted_client_are_read_if_sequences_start_alike(attacker, scope):
    victim, token_ids = tiny.build_model(), tiny.draw_token_ids(30, 20, seed=2).index_fill(1, torch.tensor(0), 7)
    # Far more drift in the first row than its sorted values tolerate.
    victim.transformer.wpe.weight[0] += victim.transformer.wte.weight[9]
    context = DefenseContext.from_mask(token_ids >= 0, SecureGenerator(b"victim"))
    rows = ClientPrefix(victim, CUT)(input_ids=token_ids)
    wire = DefensePipeline([f"permute-features:scope={scope}"]).apply("activation", rows, context).bfloat16()
    layout = RaggedLayout.from_tokens(token_ids)
    restored, is_restored = remove_permutation(layout, wire.flatten(0, 1), SortedRows, attacker, is_shuffled=False)
    assert is_restored.all() and (restored == rows.flatten(0, 1).bfloat16()).float().mean() > 0.95


def test_open_wire_whose_keys_say_nothing_is_not_taken_for_flipped_signs(attacker, monkeypatch):
    monkeypatch.setattr(selection, "_measure_excess", lambda *_: 0.0)
    monkeypatch.setattr(selection, "_measure_public_excess", lambda invariant, _: float(invariant is RowDirections))
    monkeypatch.setattr(selection, "_are_columns_unchanged", lambda *_: False)
    rows = ClientPrefix(attacker.model, CUT)(input_ids=TOKEN_IDS)
    signs = 1 - 2 * (torch.arange(tiny.WIDTH) % 2)
    assert select_invariant(Frames.from_sequences([*rows]), attacker) is RowDirections
    assert select_invariant(Frames.from_sequences([*rows * signs]), attacker) is RowMagnitudes


@pytest.mark.parametrize(("noise_scale", "is_read"), [(0, True), (1, False)])
@torch.no_grad()
def test_sorted_rows_get_the_whole_vocabulary_only_if_a_trial_matches(attacker, monkeypatch, noise_scale, is_read):
    monkeypatch.setattr(first_rows, "MIN_EXACT_ERROR_RATIO", torch.inf)
    budgets, run_search = [], BeamSearch.run
    monkeypatch.setattr(
        BeamSearch, "run", lambda self, *args: budgets.append(self.limits.max_candidates) or run_search(self, *args)
    )
    rows = ClientPrefix(attacker.model, CUT)(input_ids=TOKEN_IDS)
    rows += noise_scale * rows.std() * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    decode_sequences(RaggedLayout.from_tokens(TOKEN_IDS), rows.flatten(0, 1), attacker, SortedRows, False, False)
    limits = SortedRows.limits
    assert budgets == [limits.trial_candidates, limits.max_candidates if is_read else limits.fallback_candidates]


def test_flipped_signs_are_recognized_by_a_weak_fit_when_no_first_row_matches(attacker, monkeypatch):
    """The fits are those of a fine-tuned SmolLM2 at cut 15."""
    public = {RowDirections: 0.3, RowMagnitudes: 0.069, RowSpan: 0.376}
    observed = {RowDirections: 0.03, RowMagnitudes: 0.046, RowSpan: 0.101}
    monkeypatch.setattr(selection, "_measure_public_excess", lambda invariant, _: public[invariant])
    monkeypatch.setattr(selection, "_measure_excess", lambda invariant, *_: observed[invariant])
    frames = Frames.from_sequences([*torch.randn(4, 20, tiny.WIDTH, generator=torch.Generator().manual_seed(0))])
    assert select_invariant(frames, attacker) is RowMagnitudes
