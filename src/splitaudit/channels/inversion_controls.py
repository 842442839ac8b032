"""Checks that an inversion attack works, and that the traffic matches the declared system."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch

from splitaudit.attacks.base import Knowledge
from splitaudit.capture.truth import GroundTruth
from splitaudit.channels import diagnostics
from splitaudit.channels.attack_runner import AttackRunner
from splitaudit.channels.outcome import EvaluatorOutcome
from splitaudit.models.block_identification import compute_block_inputs, compute_block_similarities
from splitaudit.results.schema import Flag
from splitaudit.results.scores import Control, Rate, ReconstructionResult
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.baselines import CONTROL_DOCUMENT_COUNT
from splitaudit.simulation.labeled_capture import LabeledCapture

# Undefended activations reveal nearly all tokens, so an attack with a lower recovery rate on them is faulty.
MIN_UNDEFENDED_RECOVERY_RATE = 0.5
CUT_CHECK_TOKEN_COUNT = 64


def run_controls(runner: AttackRunner, source: LabeledCapture, thresholds: Thresholds) -> Iterator[Control]:
    """Check that the attack inverts undefended traffic, and recovers none of the text of `source` from other text."""
    knowledge = runner.nonadaptive_knowledge
    unrelated = runner.context.capture_unrelated_traffic(False)
    unrelated_guesses = runner.run_on_control(unrelated, source, knowledge)
    undefended = runner.context.inputs.undefended
    if undefended and runner.channel != "response":
        description = "the same run, undefended"
        guesses = runner.run_on_control(undefended, source, knowledge)
        truths = undefended.truths
    else:
        description = "unrelated text, undefended"
        guesses = unrelated_guesses
        truths = unrelated.truths
    if runner.channel == "response":
        truths = [_compute_greedy_targets(runner.adaptive_knowledge, truth) for truth in truths]
    if reading := runner.score_guesses(truths, guesses, Thresholds(thresholds.limits)):
        control = Control.from_result(runner.name, "positive", description, reading)
        if runner.channel in ("forward", "joint"):
            control.behaved &= reading.recovered["tokens"].rate >= MIN_UNDEFENDED_RECOVERY_RATE
        yield control
    if reading := runner.score_guesses(source.truths, unrelated_guesses, thresholds):
        yield Control.from_result(runner.name, "negative", "unrelated text against the real truth", reading)


def check_cut(knowledge: Knowledge, source: LabeledCapture) -> Iterator[Flag]:
    """Flag activations that match another block's input better than the declared one's.

    Adjacent blocks have similar inputs, so an attack may succeed well enough at an incorrect cut to hide the error.
    """
    usable = (
        (sequence, truth)
        for sequence, truth in source.iter_labeled_sequences()
        if "activation" in sequence.messages and len(truth.order) > 1
    )
    token_ids = []
    activations = []
    for sequence, truth in islice(usable, CONTROL_DOCUMENT_COUNT // 2):
        row_indices = truth.order[:CUT_CHECK_TOKEN_COUNT]
        token_ids.append(torch.from_numpy(truth.tokens[row_indices]))
        activations.append(sequence.messages["activation"][row_indices])
    if token_ids:
        similarities = compute_block_similarities(compute_block_inputs(knowledge.model, token_ids)[:-1], activations)
        yield from diagnostics.check_declared_cut(similarities, knowledge.server_block_range.start)


def check_capture_mismatch(
    runner: AttackRunner,
    readings: Sequence[ReconstructionResult],
    controls: Sequence[Control],
    source: LabeledCapture,
    thresholds: Thresholds,
) -> EvaluatorOutcome:
    """Return a finding if a key or an unknown defense may hide a leak, or a flag if far too little is recovered.

    Args:
        readings: The attack's readings. There is at least one.
        source: The audited capture whose messages the control traffic is restricted to.
    """
    inputs = runner.context.inputs
    leaks = any(reading.leaks for reading in readings)
    if opaque_defenses := diagnostics.list_opaque_defenses(runner.channel, inputs, runner.context.defenses):
        finding = diagnostics.make_not_adapted_finding(runner.channel, opaque_defenses)
        return EvaluatorOutcome(findings=() if runner.context.is_decided_by(readings) else (finding,))
    # Once a leak is detected, only undefended activations have an expected recovery rate.
    if inputs.undefended or (leaks and (runner.channel != "forward" or inputs.defenses)):
        return EvaluatorOutcome()
    expected_rate = _measure_expected_rate(runner, controls, source, thresholds)
    unaided_readings = [reading for reading in readings if not reading.known_plaintext] or readings
    ascending_readings = sorted(unaided_readings, key=lambda reading: reading.recovered["tokens"].rate)
    best_rate_by_traffic = {reading.traffic: reading.recovered["tokens"] for reading in ascending_readings}
    lowest_rate = min(best_rate_by_traffic.values(), key=lambda rate: rate.high)
    return EvaluatorOutcome(flags=tuple(diagnostics.check_recovery_rate(runner.channel, lowest_rate, expected_rate)))


def _measure_expected_rate(
    runner: AttackRunner, controls: Sequence[Control], source: LabeledCapture, thresholds: Thresholds
) -> Rate | None:
    """Return the attack's token recovery rate on a simulation of the declared system."""
    if not runner.context.inputs.defenses:
        # The positive control already is that simulation.
        return next((control.tokens for control in controls if control.kind == "positive"), None)
    simulated = runner.context.capture_unrelated_traffic(True)
    guesses = runner.run_on_control(simulated, source, runner.adaptive_knowledge)
    reading = runner.score_guesses(simulated.truths, guesses, thresholds)
    return reading.recovered["tokens"] if reading else None


def _compute_greedy_targets(knowledge: Knowledge, truth: GroundTruth) -> GroundTruth:
    """Replace each token by the model's greedy prediction from the tokens before it, as if it had been generated."""
    token_ids = torch.from_numpy(truth.tokens)[None].to(knowledge.device)
    predicted_ids = knowledge.model(input_ids=token_ids, use_cache=False).logits[0].argmax(-1).roll(1)
    return replace(truth, tokens=predicted_ids.cpu().numpy(), original=None)
