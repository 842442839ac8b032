"""What the built-in trainable defenses have in common."""

from torch import Tensor, nn


class TrainableDefense(nn.Module):
    """The base of a dataclass whose fields are its settings. It must set `eq=False`, as modules are hashed."""

    def __post_init__(self) -> None:
        super().__init__()


def build_mlp(input_width: int, hidden_width: int, output_width: int, starts_at_zero: bool = False) -> nn.Sequential:
    """Return a network with one hidden layer, which normalizes its input."""
    output_layer = nn.Linear(hidden_width, output_width)
    if starts_at_zero:
        for weights in output_layer.parameters():
            nn.init.zeros_(weights)
    return nn.Sequential(nn.LayerNorm(input_width), nn.Linear(input_width, hidden_width), nn.GELU(), output_layer)


def reverse_gradient(values: Tensor, factor: float) -> Tensor:
    """Return `values`, with a gradient that is `-factor` times the true one."""
    return values.detach() - factor * (values - values.detach())
