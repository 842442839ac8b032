"""What Gaussian noise guarantees. A `shift` is the largest L2 change of the signal, in standard deviations."""

import math

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri


def compute_gaussian_delta(epsilon: float, shift: float) -> float:
    """Return the smallest delta for which the mechanism is (`epsilon`, delta)-DP (Balle and Wang, 2018)."""
    return float(ndtr(shift / 2 - epsilon / shift) - math.exp(epsilon + log_ndtr(-shift / 2 - epsilon / shift)))


def calibrate_gaussian_noise(epsilon: float, delta: float) -> float:
    """Return the smallest standard deviation that gives (`epsilon`, `delta`)-DP at a sensitivity of 1."""
    log_shift = brentq(lambda value: compute_gaussian_delta(epsilon, math.exp(value)) - delta, -50, 20)
    return math.exp(-log_shift)


def compute_recovery_bound(blind_rate: float, shift: float) -> float:
    """Return the highest success rate of any attacker whose best guess without the signal succeeds at `blind_rate`."""
    return float(ndtr(ndtri(blind_rate) + shift))
