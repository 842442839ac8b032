"""One report from the audits of several seeds."""

from collections import defaultdict

import numpy as np

from splitaudit.results.schema import PooledEffect, Report
from splitaudit.results.scores import ReconstructionResult
from splitaudit.scoring.verdict import VERDICTS_BY_SEVERITY
from splitaudit.stats.effects import compute_bootstrap_interval, pool_random_effects


def pool_reports(reports: dict[int, Report]) -> Report:
    """Return the worst of `reports`, which are keyed by seed, with each attack's effect pooled over all seeds."""
    seed, worst = max(reports.items(), key=lambda item: VERDICTS_BY_SEVERITY.index(item[1].verdict))
    readings_by_key: dict[tuple, list[ReconstructionResult]] = defaultdict(list)
    for report in reports.values():
        for channel, result in report.channels.items():
            for reading in result.readings:
                readings_by_key[channel, reading.traffic, reading.label].append(reading)
    pooled = []
    for (channel, traffic, label), readings in readings_by_key.items():
        seed_effects = [np.array(reading.frame_effects) for reading in readings]
        if len(seed_effects) > 1:
            standard_errors = [frame_effects.std() / len(frame_effects) ** 0.5 for frame_effects in seed_effects]
            effects = [float(frame_effects.mean()) for frame_effects in seed_effects]
            pooled.append(
                PooledEffect(
                    channel=channel,
                    traffic=traffic,
                    attack=label,
                    effects=effects,
                    random_effects=pool_random_effects(effects, standard_errors),
                    hierarchical=compute_bootstrap_interval(seed_effects),
                )
            )
    verdicts = {seed: report.verdict for seed, report in reports.items()}
    note = f"This is the worst of {len(reports)} seeds, seed {seed}. Each has its own report under seed-N/."
    return worst.model_copy(update={"seeds": verdicts, "pooled": pooled, "notes": [note, *worst.notes]})
