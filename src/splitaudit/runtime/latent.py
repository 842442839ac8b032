"""The client's side of the latent system: a frozen model, and a learned codec in place of the server's blocks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, mse_loss
from transformers import PreTrainedModel

from splitaudit.defenses.latent import Latent
from splitaudit.models.hidden_state_cache import HiddenStateCache, HiddenStates
from splitaudit.models.parts import ClientModel, RoundTrip
from splitaudit.runtime.adversary import Adversary

UNNORMALIZED_LOSS_WEIGHT = 0.001


class LatentClientModel(nn.Module):
    """Maps tokens to the input of `head`. The tail blocks get the state at the cut plus the decoded response."""

    # Of the last forward pass.
    distillation: Tensor

    def __init__(
        self, model: PreTrainedModel, server_block_range: range, settings: Latent, states: HiddenStates
    ) -> None:
        super().__init__()
        model.requires_grad_(False)
        width, hidden = settings.width, model.config.get_text_config().hidden_size
        self.encoder = nn.Sequential(*_build_mlp_layers(hidden, 2 * width, width), nn.Tanh()).to(model.device)
        self.decoder = nn.Sequential(*_build_mlp_layers(width, 2 * width, hidden)).to(model.device)
        self.adversary, self.warmup = Adversary(width, hidden).to(model.device), settings.warmup
        self.frozen = HiddenStateCache(model, server_block_range, states)
        # Not a submodule, so that it never leaves evaluation mode.
        self._tail = [ClientModel(model, range(server_block_range.stop)).eval()]
        self.head = self._tail[0].head

    @property
    def body(self) -> PreTrainedModel:
        return self._tail[0].body

    def forward(self, round_trip: RoundTrip, *, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return `[batch_size, length, hidden_size]` final states, and set `distillation` to this pass's loss."""
        self._state, teacher_state = self.frozen(input_ids, attention_mask)
        restored = self._state + self.decoder(round_trip(self.encoder(self._state)))
        student_rows, target = restored[attention_mask.bool()], teacher_state[attention_mask.bool()]
        self.distillation = mse_loss(
            _normalize_rows(student_rows), _normalize_rows(target)
        ) + UNNORMALIZED_LOSS_WEIGHT * mse_loss(student_rows, target)
        return self._tail[0](
            lambda placeholder: restored.to(placeholder), input_ids=input_ids, attention_mask=attention_mask
        )

    @torch.no_grad()
    def run_teacher(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return `[batch_size, length, hidden_size]`, the final states of the unsplit frozen model."""
        teacher_state = self.frozen(input_ids, attention_mask)[1]
        return self._tail[0](
            lambda placeholder: teacher_state.to(placeholder), input_ids=input_ids, attention_mask=attention_mask
        )

    def compute_adversarial_gradient(
        self, sent: Tensor, source_indices: Tensor, input_ids: Tensor, update: Callable[[], None]
    ) -> Tensor:
        """Train the adversary, and return its gradient on `sent`.

        Args:
            sent: `[batch_size, row_count, width]`, the rows that crossed the cut.
            source_indices: `[batch_size, row_count]`, each row's index in its sequence, or -1 for a decoy.
            input_ids: `[batch_size, length]`.
            update: Applies and clears the adversary's gradients.
        """
        real = source_indices >= 0
        source = real.nonzero()[:, 0], source_indices[real]
        gradient = self.adversary.compute_gradient(
            sent.detach()[real], input_ids[source], _normalize_rows(self._state[source]), update
        )
        return torch.zeros_like(sent).index_put((real,), gradient)

    def get_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())


def _build_mlp_layers(source: int, hidden: int, target: int) -> list[nn.Module]:
    return [nn.LayerNorm(source), nn.Linear(source, hidden), nn.GELU(), nn.Linear(hidden, target)]


def _normalize_rows(rows: Tensor) -> Tensor:
    return layer_norm(rows, rows.shape[-1:])
