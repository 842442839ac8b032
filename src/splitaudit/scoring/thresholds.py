"""The limit of each metric, and the division of the audit's error rate among its tests."""

from dataclasses import dataclass

from splitaudit.corpus.spans import SPAN_FINDERS

# The family-wise error rate of a whole audit.
ERROR_RATE = 0.05
# In points of AUC for rows and for whole documents, and in nats. docs/verdict.md derives them.
FIXED_LIMITS = {"auc": 2.0, "document_auc": 10.0, "cross_entropy": 0.1}


@dataclass(frozen=True)
class Thresholds:
    """What a group of tests is compared with.

    Attributes:
        limits: By metric, the largest excess over the floor that is accepted.
        alpha: The part of the audit's error rate that this group may spend.
    """

    limits: dict[str, float]
    alpha: float = ERROR_RATE

    @classmethod
    def from_limits(cls, limit: float = 1.0, rare_limit: float = 1.0) -> "Thresholds":
        """Build the thresholds of a whole audit.

        Args:
            limit: In points, for all tokens and for each built-in span type.
            rare_limit: In points, for rare tokens.
        """
        limits = dict.fromkeys(("tokens", *SPAN_FINDERS), limit)
        return cls(limits | {"rare_tokens": rare_limit} | FIXED_LIMITS)

    @property
    def per_metric(self) -> "Thresholds":
        """The thresholds for one metric of a reconstruction. `document_auc` is never one, so it gets no share."""
        return self.split_alpha(len(self.limits) - 1)

    def split_alpha(self, test_count: int) -> "Thresholds":
        """Return the thresholds for one of `test_count` tests (the Bonferroni correction)."""
        return Thresholds(self.limits, self.alpha / test_count)
