"""Defenses that an audit applies only to the server's view: a secret key, and every defense after it."""

from collections.abc import Sequence

from torch import Tensor

from splitaudit.capture.format import Step
from splitaudit.common.wire import IGNORED_LABEL, MESSAGES
from splitaudit.defenses.base import Defense, DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator

# The truth of a row that a defense adds.
_ADDED_ROW_TRUTH = {
    "input_ids": 0,
    "labels": IGNORED_LABEL,
    "real_rows": False,
    "row_positions": -1,
    "template_rows": False,
}


class ViewDefenses:
    """All messages of a step get the same keys. Any other defense acts on the messages that it names."""

    def __init__(self, specs: Sequence[str | Defense], generator: SecureGenerator) -> None:
        self._specs = specs
        self.reset(generator)

    def reset(self, generator: SecureGenerator) -> None:
        """Discard the defenses' state, and draw from `generator` from now on."""
        self._pipelines = [DefensePipeline([spec]) for spec in self._specs]
        self._generator = generator

    def transform_step(self, step: Step) -> Step:
        """Return the messages of `step` as the server observes them, with its truth in the new order of the rows."""
        for pipeline in self._pipelines:
            self._generator = self._generator.derive("next")
            step = step | self._apply_defense(pipeline, step)
        return step

    def _apply_defense(self, pipeline: DefensePipeline, step: Step) -> Step:
        changed: dict[str, Tensor] = {}
        has_secret_key = pipeline.stages[0].has_secret_key
        for message in filter(step.__contains__, MESSAGES):
            generator = self._generator.derive("key" if has_secret_key else message)
            context = DefenseContext.from_mask(step["attention_mask"], generator)
            changed[message] = pipeline.compute_server_view(
                "activation" if has_secret_key else message, step[message].detach(), context
            )
        is_added = context.source_indices < 0
        for key in _ADDED_ROW_TRUTH.keys() & step.keys():
            values = step[key].gather(1, context.source_indices.clamp_min(0))
            changed[key] = values.masked_fill(is_added, _ADDED_ROW_TRUTH[key])
        return changed | {"attention_mask": context.mask}
