from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


class Permute:
    """Send each frame's rows in a fresh secret order, and put the response back in order."""

    properties = DefenseProperties(
        incompatibility_reason="causal attention needs the rows' order, and sending it would reveal the permutation",
        shuffles_rows=True,
        is_secret_key=True,
    )

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        self._order = context.secret.uniform(*context.mask.shape).argsort(1).to(rows.device)
        context.mask, context.source_indices = (
            context.mask.gather(1, self._order),
            context.source_indices.gather(1, self._order),
        )
        return rows.take_along_dim(self._order[..., None], 1)

    def undo(self, rows: Tensor) -> Tensor:
        return rows.take_along_dim(self._order.argsort(1)[..., None], 1)


DEFENSE = Permute
