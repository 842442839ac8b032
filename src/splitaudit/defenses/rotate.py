from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


class Rotate:
    """Multiply each frame by a fresh secret rotation, and the response by its inverse."""

    properties = DefenseProperties(
        incompatibility_reason="a transformer block does not commute with a rotation, so its response would be garbage",
        is_secret_key=True,
    )

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        batch, _, width = rows.shape
        self._rotation = context.secret.rotation(batch, width, width).to(rows)
        return rows @ self._rotation

    def undo(self, rows: Tensor) -> Tensor:
        return rows @ self._rotation.mT


DEFENSE = Rotate
