"""The tuned values of `standard`. They were chosen on other models and documents than those that are reported.

An *error* is the squared sine between an observed row and a predicted one. A *margin* is a token's log-likelihood over
that of the runner-up, in nats.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LikelihoodSettings:
    """How errors become log-likelihoods, and which errors are outliers."""

    # Nats for each factor of e by which a token's error is below an alternative's, where the error is weight drift.
    inverse_temperature: float = 20.0
    # The inverse temperature that is measured under noise is scaled by this.
    noisy_temperature_scale: float = 0.7
    # Above this median error, most of the error is noise. Below the second, the attacker's weights are nearly exact.
    noisy_error: float = 0.25
    exact_error: float = 0.01
    # An error of this size, clamped to these multiples of the median, suggests a token that has not been tried.
    outlier_error: float = 0.1
    min_outlier_factor: float = 3.0
    max_outlier_factor: float = 30.0


@dataclass(frozen=True)
class SearchSettings:
    """The search of activations."""

    shortlist_size: int = 16
    # The alternatives that get a forward pass, if their residual alignment is within the tolerance of the best one's.
    alternative_count: int = 4
    alignment_tolerance: float = 0.08
    # A row is rescored when its residual alignment with the best alternative exceeds this value.
    # The alignment is about 0 for a correct token and about 0.3 for an incorrect one.
    alignment_threshold: float = 0.04
    nats_per_alignment: float = 100.0
    # The weight of the residual in the query that looks up further candidates.
    residual_weight: float = 4.0
    min_accept_margin: float = 8.0
    # The candidates from each source for a row with a small margin, and for a row that no alternative fits.
    close_candidate_count: int = 2
    expanded_candidate_count: int = 16
    max_expanded_rows: int = 80
    # After fine-tuning, the language model proposes this many tokens for each candidate, and their keys select.
    language_pool_factor: int = 8
    # Under noise, this many of each row's nearest keys get a forward pass at the end.
    noisy_key_count: int = 4
    # With nearly exact weights, the last few outliers get this many times the expanded candidates.
    outlier_expansion_factor: int = 8
    # Nats for each unit of cosine between a row and a token's key. It decides where no prediction fits.
    key_weight: float = 30.0
    tuned_key_weight: float = 80.0
    # The pseudo-count that smooths the traffic's own token frequencies.
    unigram_smoothing: float = 100.0
    max_iterations: int = 8
    # The search stops after this many candidate forwards for each row, plus the base.
    budget_per_row: int = 24
    base_budget: int = 50_000
    # It has not converged if its last iteration changed more than this fraction of the tokens.
    max_changed_fraction: float = 0.05


@dataclass(frozen=True)
class FirstTokenSettings:
    """The lookup of each sequence's first token, and its inference from the rows after it."""

    iteration_count: int = 6
    shortlist_size: int = 48
    # The variances of the drift that all first rows share, and of that which similar rows do, relative to a row's own.
    shared_drift_variance: float = 4.0
    local_drift_variance: float = 4.0
    # The weight of the prior on spacing and case. The likelihood of a first token overstates its evidence.
    case_prior_weight: float = 3.0
    # An attention sink's largest entry is at least this many times that of a median row.
    min_sink_ratio: float = 10.0
    # The prior mixes the model's first tokens, its prediction after a line break, and the words of the recovered text.
    prior_weights: tuple[float, float, float] = (0.4, 0.3, 0.3)
    # The pseudo-count of its spacing and case, and what is subtracted from the count of each first token.
    case_smoothing: float = 4.0
    count_discount: float = 0.5
    # The second token may be wrong, so its log-probability after a first token counts as at least this.
    min_bigram_score: float = -16.0
    # The lookup's confidence is discounted if it finds a smaller fraction of public tokens after the declared defenses.
    min_lookup_accuracy: float = 0.1
    # A lookup with this confidence is kept even then, as an assumed defense may have spared the first rows.
    certain_confidence: float = 0.99
    # Below this confidence, the token is inferred from the next `context_position_count` rows.
    min_confidence: float = 0.5
    context_position_count: int = 3
    # The fraction of the Gaussian log-likelihood of those rows that counts, as their residuals are not independent.
    context_evidence_weight: float = 0.35
    # It is divided by the number of sequences that have the same tokens in those rows, up to this number.
    max_repeat_count: int = 64
    # The pseudo-count that shrinks the mean residual of a token's rows toward that of all rows.
    token_drift_smoothing: float = 8.0
    # The choice among the finalists alternates with an estimate of each position's drift, which has this pseudo-count.
    context_drift_iteration_count: int = 4
    drift_smoothing: float = 4.0
    # Before the first estimate, the evidence is scaled by this.
    initial_evidence_scale: float = 0.5
    # The pseudo-count, in rows for each dimension, that shrinks the residuals' covariance toward the identity.
    covariance_smoothing: float = 4.0
    context_iteration_count: int = 3
    context_candidate_count: int = 20
    # The likeliest tokens under the prior are always candidates, and the likeliest one is always a finalist.
    context_prior_count: int = 4
    context_finalist_count: int = 6
    # The weight of the reference tokens' mean key in the query, and the nats for each unit of cosine with the query.
    context_reference_weight: float = 0.3
    context_key_weight: float = 60.0
    # The error of a first row's largest entry is Student-t. Its spread is estimated from at least this many tokens.
    peak_degrees_of_freedom: float = 32.0
    min_peak_token_count: int = 5
    min_peak_deviation: float = 1e-4
    # The true token may never have been a candidate, so an inferred token is not certain.
    max_context_confidence: float = 0.98


@dataclass(frozen=True)
class TuningSettings:
    """Fine-tuning the attacker's copy of the client on the recovered text."""

    max_attempts: int = 3
    # It runs while more than this fraction of the sequences, and more than two, have an uncertain row.
    max_uncertain_fraction: float = 0.02
    # It interrupts the search if more than the first fraction of the rows are uncertain, and the last iteration
    # changed fewer than the second.
    max_uncertain_row_fraction: float = 0.05
    max_changed_fraction: float = 0.15
    min_accepted_rows: int = 128
    step_count: int = 40
    warmup_steps: int = 3
    rows_per_step: int = 256
    # Steps truncate their sequences to these lengths in turn. Drift is largest in the rows just after the first.
    max_lengths: tuple[int, ...] = (256, 256, 4)
    # The rank of each linear layer's update.
    rank: int = 16
    # Adam's step sizes. That of the `down` factors is relative to the RMS of a unit vector, and the others to the
    # median standard deviation of the weight matrices.
    down_learning_rate: float = 0.03
    up_learning_rate: float = 4e-3
    vector_learning_rate: float = 4e-4
    adam_betas: tuple[float, float] = (0.8, 0.99)
    # The loss is `angle_weight * sqrt(angle_offset - cosine)`, plus the error of the log norm.
    angle_weight: float = 8.0
    angle_offset: float = 1.02


@dataclass(frozen=True)
class GradientSettings:
    """The search of gradients."""

    max_iterations: int = 6
    # In these first iterations, the model's predictions are shifted toward the token frequencies of the traffic.
    adaptation_iterations: int = 2
    shortlist_size: int = 12
    alternative_count: int = 4
    # Nats for each kind of evidence, from a logistic regression. First, the prediction's angular error and cosine.
    inverse_temperature: float = 1.5
    cosine_weight: float = 6.0
    # The squared z-score of a key's cosine with the row, and the z-score of that with the label's part of it.
    squared_key_weight: float = 0.16
    label_key_weight: float = 0.12
    # The language model's log-probability and probability, and the log-probability of the next token.
    language_weight: float = 0.5
    probability_weight: float = 2.3
    next_token_weight: float = 0.4
    # The log of one plus the count of the same pair of tokens in other rows.
    bigram_weight: float = 2.0
    # The weight of the traffic's token frequencies in the model's probabilities, and the pseudo-count of its pairs.
    unigram_weight: float = 0.1
    bigram_smoothing: float = 10.0
    # A token counts with its confidence, but at least this much.
    min_count_weight: float = 0.2
    # Nats for each unit of a key's z-score, before any prediction exists.
    key_weight: float = 1.25
    # The inverse temperature with which a prediction is compared with a chance match.
    chance_inverse_temperature: float = 40.0
    # In ranking alternatives, the further weight of the label's key, and the nats lost by the last iteration's ones.
    priority_key_factor: float = 2.0
    retry_penalty: float = 4.0
    # After these iterations, each first token is compared with the likeliest others by the rows of the next labels.
    first_token_iterations: tuple[int, ...] = (1, 3)
    first_candidate_count: int = 24
    first_label_count: int = 2
    first_inverse_temperature: float = 14.0
    # The true token may never have been a candidate.
    max_first_confidence: float = 0.9
    # A row gets no alternatives if its prediction is this close in angle and in log norm.
    min_accept_cosine: float = 0.8
    max_accept_norm_error: float = 0.5
    # A token from the activations is final at the first confidence, and is the starting point above the second.
    min_final_confidence: float = 0.99
    min_initial_confidence: float = 0.1
    # The activations' inverse temperature is their width divided by this.
    activation_temperature: float = 12.0


@dataclass(frozen=True)
class AdaptationSettings:
    """Adapting to noise and to mixup."""

    # Noise is estimated in units of a row's RMS. Fine-tuning and unusual text look like noise below the minimum.
    min_noise_sigma: float = 0.65
    max_noise_sigma: float = 8.0
    # No estimate is possible if the model's own rows have more than this relative energy in their weakest directions.
    max_baseline_energy: float = 0.6
    # A sequence is searched if one of its rows resembles the model's by the first z-score, or their sum by the second.
    min_row_z_score: float = 7.0
    min_sequence_z_score: float = 4.0
    # No sequence is skipped unless a barely readable row has this z-score.
    min_readable_z_score: float = 2.0
    # Nor if a trial of this many of their rows ends above this mean confidence, or if they have few more rows.
    trial_row_count: int = 256
    max_trial_confidence: float = 0.02
    min_skipped_row_count: int = 1024
    # A client may fill its mixup pool a batch at a time, so a partner can lie this many rows before the pool.
    mixup_slack_rows: int = 1024
    # A weaker match than this many standard deviations means that the partner was never captured.
    min_mixup_match: float = 6.0


@dataclass(frozen=True)
class StandardSettings:
    likelihood: LikelihoodSettings = LikelihoodSettings()
    search: SearchSettings = SearchSettings()
    first_token: FirstTokenSettings = FirstTokenSettings()
    tuning: TuningSettings = TuningSettings()
    gradient: GradientSettings = GradientSettings()
    adaptation: AdaptationSettings = AdaptationSettings()


@dataclass(frozen=True)
class StatisticsSettings:
    """The statistics of the public model. They are cached on disk, so a change must raise `cache.REVISION`."""

    rows_per_dimension: int = 16
    random_token_fraction: float = 1 / 3
    long_sequence_length: int = 1024
    # Weight drift is simulated by this many draws of uniform noise, at this fraction of a matrix's deviation.
    perturbation_count: int = 6
    weight_noise_scale: float = 0.05
    # The first tokens that share one second token.
    pair_group_size: int = 32
    # The variance along the first rows' mean that the index ignores, as any row may become an attention sink.
    sink_variance: float = 1000.0
    # The noise that a table of first rows allows for, relative to its median variance.
    covariance_regularization: float = 20.0


DEFAULT_SETTINGS = StandardSettings()
STATISTICS_SETTINGS = StatisticsSettings()
