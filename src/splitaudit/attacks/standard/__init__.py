"""The default attack. docs/attacks.md describes the method."""

from collections.abc import Callable
from functools import partial

from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.standard.embedding_inverter import invert_embeddings
from splitaudit.attacks.standard.inverter import get_inverter, keeps_rows_in_order
from splitaudit.attacks.standard.precompute import get_context_index
from splitaudit.attacks.standard.row_search import replace_rows, search_rows
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS, StandardSettings
from splitaudit.attacks.standard.substitution import infer_original_tokens
from splitaudit.attacks.standard.token_index import MatchScore
from splitaudit.common.wire import get_first_gradient
from splitaudit.defenses.pipeline import DefensePipeline

# After an embedding inverter, a search follows if the mean confidence is below this, and if the undefended rows of the
# inverter's tokens have this median cosine with the observed ones. Otherwise no candidate would match.
MIN_FINAL_CONFIDENCE = 0.995
MIN_SEARCH_COSINE = 0.6


def run_standard_attack(
    traffic: Traffic,
    knowledge: Knowledge,
    settings: StandardSettings = DEFAULT_SETTINGS,
    get_match_score: Callable[[Knowledge], MatchScore] = get_context_index,
) -> Guess:
    """The strongest attack, which adapts to the declared defenses and has nothing to tune.

    Args:
        get_match_score: Returns the score by which the activations after each sequence's first are compared.
            With any but the default, no secret key is looked for.
    """
    pipeline = DefensePipeline(knowledge.defenses)
    search = partial(_search_restored_rows, traffic, knowledge, settings, get_match_score)
    has_inverter = pipeline.get_stages("embedding") and keeps_rows_in_order(pipeline.get_stages("activation"))
    if has_inverter and "activation" in traffic.messages:
        guess = _invert_and_search(traffic, knowledge, search)
    else:
        guess = search()
    if pipeline.get_stages("tokens") and traffic.messages.keys() != {"response"}:
        return infer_original_tokens(traffic.layout, guess, knowledge)
    return guess


def _invert_and_search(traffic: Traffic, knowledge: Knowledge, search: Callable[[], Guess]) -> Guess:
    """Give each row the token of the embedding inverter or that of `search`, whichever is more confident."""
    layout, activation = traffic.layout, traffic.messages["activation"]
    guess = invert_embeddings(layout, activation, knowledge)
    if guess.confidence.mean() > MIN_FINAL_CONFIDENCE:
        return guess
    project_rows = get_context_index(knowledge.with_defenses([])).project_rows
    cosines = (project_rows(activation) * project_rows(knowledge.scorer.forward(layout, guess.tokens))).sum(1)
    if cosines.median() < MIN_SEARCH_COSINE and not get_first_gradient(traffic.messages):
        return guess
    searched = search()
    rows = layout.rows[(searched.confidence > guess.confidence) & (guess.confidence < MIN_FINAL_CONFIDENCE)]
    return replace_rows(guess, rows, searched.tokens[rows], searched.confidence[rows])


def _search_restored_rows(
    traffic: Traffic,
    knowledge: Knowledge,
    settings: StandardSettings,
    get_match_score: Callable[[Knowledge], MatchScore],
) -> Guess:
    """Undo any trained defense of the activations, and search with the defenses that calibration can run."""
    stages = zip(knowledge.defenses, DefensePipeline(knowledge.defenses).stages, strict=True)
    inverter = get_inverter(knowledge) if "activation" in traffic.messages else None
    defenses = [
        spec
        for spec, stage in stages
        if not stage.changes_input and stage.module is None and not (inverter and "activation" in stage.messages)
    ]
    if inverter:
        activation = inverter.restore_rows(traffic.layout, traffic.messages["activation"])
        traffic = Traffic(traffic.layout, traffic.messages | {"activation": activation})
        defenses.insert(0, inverter)
    return search_rows(traffic, knowledge.with_defenses(defenses), settings, get_match_score)


ATTACK = run_standard_attack
