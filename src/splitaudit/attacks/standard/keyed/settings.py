"""The tuned values of the search by invariants. Each invariant's own values are in its module."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecodingSettings:
    # The candidates in a position's first round. Each further round adds this fraction of the candidates so far.
    initial_count: int = 4
    growth_rate: float = 0.3
    # A round has at least this many candidates in all, as a smaller forward pass takes as long.
    min_round_size: int = 48
    # A position is settled by a candidate that has these log-odds against all untested ones, and whose error is at most
    # this multiple of the sequence's usual error.
    min_log_odds: float = 6.0
    error_tolerance: float = 4.0
    # A row also counts as matched if its likelihood ratio exceeds the number of tested candidates by this many nats.
    min_match_margin: float = 2.0
    # A row after a mismatch needs this many, as a false match starts a search of the whole vocabulary.
    min_new_match_margin: float = 11.0
    # The weight of the latest position in the logarithm of the usual error, and the most by which it may exceed that.
    error_smoothing: float = 0.3
    max_log_error_rise: float = 2.0
    # A hypothesis is kept within this many nats of the best, and is tested first within the second.
    beam_margin: float = 9.0
    test_margin: float = 2.0
    # The sequences of the trial in `SearchLimits`.
    trial_sequence_count: int = 4
    # The beam width of sequences with withheld rows.
    gap_beam_width: int = 64
    # The candidates for each further attempt at the openings of a chunk's unmatched sequences, on a CPU.
    retry_budget: int = 2**21
    # The sequences that get that attempt, for each one that has matched. Each attempt doubles the beam width.
    retries_per_match: int = 4
    # The weights, beside the model's prediction, of the tokens that were decoded so far and of all tokens.
    frequency_weight: float = 0.1
    uniform_weight: float = 0.002
    # The probability that a key misleads, so that the prior alone should rank.
    key_failure_rate: float = 0.01
    # The confidence of a token whose error exceeds `SearchLimits.max_exact_error`.
    max_inexact_confidence: float = 0.8
    # An error above this multiple of the lower quartile of all errors is an outlier. Its sequence is searched again,
    # unless it is the only one and its token has the confidence below.
    outlier_error_ratio: float = 20.0
    min_settled_confidence: float = 0.99


SETTINGS = DecodingSettings()
