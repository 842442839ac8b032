"""The evaluator of an attack that inverts the public model to reconstruct tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch

from splitaudit.attacks.base import Guess
from splitaudit.attacks.recovery import Recovered, write_recovered
from splitaudit.channels import diagnostics
from splitaudit.channels.alignment import evaluate_aligned_attack
from splitaudit.channels.attack_runner import AttackRunner, get_reordered_tokens, get_row_tokens
from splitaudit.channels.base import FIRST_SAMPLE_BUDGET, AuditContext
from splitaudit.channels.examples import build_examples
from splitaudit.channels.inversion_controls import check_capture_mismatch, check_cut, run_controls
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes
from splitaudit.channels.row_analysis import has_interleaved_decoys
from splitaudit.common.wire import Channel
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture

# Its remaining arguments are a capture and the thresholds.
AttackVariant = partial[EvaluatorOutcome]


@dataclass(frozen=True)
class InversionEvaluator:
    """Runs the attack with the spec `name` on each capture, and then its controls. It needs `context.knowledge`."""

    name: str

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        sources = context.list_sources(channel)
        samples = [source.select_first_sequences(*FIRST_SAMPLE_BUDGET) for source in sources[:1]]
        # `joint` always reads all the traffic, so no leak of the gradients goes unreported.
        if context.is_text_read and channel != "joint" and samples != sources:
            outcome = self.evaluate_sources(context, channel, thresholds, previous, samples)
            if outcome.leaks:
                reason = (
                    f"The activations already give the text, so only a sample was read. --only {channel} reads all."
                )
                return replace(outcome, reason=reason)
        return self.evaluate_sources(context, channel, thresholds, previous, sources)

    def evaluate_sources(
        self,
        context: AuditContext,
        channel: Channel,
        thresholds: Thresholds,
        previous: EvaluatorOutcome,
        sources: list[LabeledCapture],
    ) -> EvaluatorOutcome:
        assert context.knowledge
        runner = AttackRunner(self.name, context.get_attack(self.name), channel, context, context.knowledge)
        return collect_outcomes(_run_with_controls(runner, sources, thresholds))


def _run_with_controls(
    runner: AttackRunner, sources: list[LabeledCapture], thresholds: Thresholds
) -> Iterator[EvaluatorOutcome]:
    variants = _list_variants(runner)
    scoring_count = sum(len(source.split_prompts_and_answers()) for source in sources)
    thresholds = thresholds.split_alpha(len(variants) * scoring_count)
    outcome = EvaluatorOutcome()
    for run_variant in variants:
        is_aligned = run_variant.func is evaluate_aligned_attack
        if runner.context.is_decided_by(outcome.readings) and not (is_aligned and outcome.has_partial_reading):
            continue
        for source in sources:
            outcome = outcome.merge(run_variant(source, thresholds))
    yield outcome
    if outcome.leaks and runner.context.is_text_read:
        return
    controls = tuple(run_controls(runner, sources[0], thresholds))
    yield EvaluatorOutcome(controls=controls)
    target_system = runner.context.inputs.target_system
    is_foreign = not target_system or (target_system.system.runtime != "torch" and not target_system.system.defenses)
    if runner.channel == "forward" and is_foreign:
        flags = (flag for source in sources for flag in check_cut(runner.adaptive_knowledge, source))
        yield EvaluatorOutcome(flags=tuple(flags))
    # A response's token is predicted, not inverted, so it has no expected recovery rate.
    if outcome.readings and runner.channel != "response":
        yield check_capture_mismatch(runner, outcome.readings, controls, sources[0], thresholds)


def _list_variants(runner: AttackRunner) -> list[AttackVariant]:
    """Return the variants to try until one shows a leak.

    The adaptive attack may fail because a declared defense was not applied, or because the traffic is rotated.
    """
    variants: list[AttackVariant] = [partial(_evaluate_attack, runner, is_adaptive=True)]
    if runner.adaptive_knowledge.defenses and runner.channel != "response":
        variants.append(partial(_evaluate_attack, runner, is_adaptive=False))
    if runner.channel == "forward":
        variants.append(partial(evaluate_aligned_attack, runner))
    return variants


def _evaluate_attack(
    runner: AttackRunner, source: LabeledCapture, thresholds: Thresholds, is_adaptive: bool
) -> EvaluatorOutcome:
    """Attack `source`, write the recovered text to the private directory, and score it."""
    knowledge = runner.adaptive_knowledge if is_adaptive else runner.nonadaptive_knowledge
    needs_no_gradient = runner.channel == "joint" and (runner.name, source.name) in runner.context.exact_readings
    reader = replace(runner, channel="forward") if needs_no_gradient else runner
    keep_masks = _select_attacked_rows(reader, source)
    sequences = (
        sequence.drop_decoy_rows(torch.from_numpy(keep_mask))
        for sequence, keep_mask in zip(source.iter_sequences(), keep_masks, strict=True)
    )
    guesses, seconds = reader.run_cached(sequences, len(source.truths), source, knowledge)
    _write_recovered_text(runner, source, guesses, is_adaptive)
    # The key says whether the tokens are in the order that the attack predicts.
    predictions_by_order = {False: list(map(get_row_tokens, guesses, keep_masks, source.truths))}
    if any(guess.order is not None for guess in guesses):
        predictions_by_order[True] = list(map(get_reordered_tokens, guesses, source.truths))
    thresholds = thresholds.split_alpha(len(predictions_by_order))
    example_tokenizer = knowledge.tokenizer if runner.context.show_text else None
    outcome = EvaluatorOutcome()
    truths_by_traffic = source.split_prompts_and_answers()
    for (traffic_name, truths), is_reordered in product(truths_by_traffic.items(), predictions_by_order):
        scorer, predictions = runner.build_scorer(truths, predictions_by_order[is_reordered])
        if scorer and (reading := scorer.score_attack(runner.name, predictions, thresholds, seconds)):
            reading.traffic = traffic_name
            reading.knows_defenses = is_adaptive
            reading.knows_defense_weights = bool(knowledge.defense_state)
            reading.reordered = is_reordered
            reading.invariant = _describe_invariants(guesses)
            pairs = zip(truths, predictions_by_order[is_reordered], strict=True)
            read_tokens = [tokens[truth.list_private_indices()] for truth, tokens in pairs if len(tokens)]
            examples = build_examples(traffic_name, scorer, predictions, read_tokens, example_tokenizer)
            outcome = outcome.merge(EvaluatorOutcome(readings=(reading,), examples=examples))
    if is_adaptive and not all(guess.converged for guess in guesses):
        flag = diagnostics.make_not_converged_flag(runner.channel, runner.name, source.name)
        outcome = outcome.merge(EvaluatorOutcome(flags=(flag,)))
    return outcome


def _describe_invariants(guesses: list[Guess]) -> str | None:
    """Each chunk of a capture is attacked separately, so the guesses may name several invariants."""
    return " and ".join(dict.fromkeys(guess.invariant for guess in guesses if guess.invariant)) or None


def _select_attacked_rows(runner: AttackRunner, source: LabeledCapture) -> list[np.ndarray]:
    """Padding at the end affects no real row, so rows are filtered only if decoys are interleaved."""
    if any(map(has_interleaved_decoys, source.truths)):
        return runner.context.get_row_analysis(source).predict_real_row_masks(runner.channel, source)
    return [np.ones_like(truth.real_rows) for truth in source.truths]


def _write_recovered_text(
    runner: AttackRunner, source: LabeledCapture, guesses: list[Guess], is_adaptive: bool
) -> None:
    attack_name = re.sub(r"\W+", "-", runner.name) + ("" if is_adaptive else "-unaware")
    path = runner.context.private_directory / f"recovered-{source.name}-{runner.channel}-{attack_name}.jsonl"
    write_recovered(path, (Recovered.from_guess(guess, runner.adaptive_knowledge.tokenizer) for guess in guesses))
