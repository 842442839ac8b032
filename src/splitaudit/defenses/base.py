"""The interface of a defense, its declared properties, and the context of the message that it transforms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.common.wire import MAX_ROWS, Site
from splitaudit.defenses.secure_generator import SecureGenerator

# The rows that share one key.
KeyScope = Literal["run", "sequence", "row"]


@dataclass(frozen=True)
class ModelDescription:
    """The argument of a defense's optional method `setup`, which is called once, before any text is sent.

    Attributes:
        embeddings: `[vocabulary_size, embedding_width]`, a float32 copy of the input embeddings before training.
        hidden_size: The width of the rows at the cut.
    """

    embeddings: Tensor
    hidden_size: int
    tokenizer: Tokenizer


@dataclass
class DefenseContext:
    """The row metadata and the randomness that all four messages of one step share."""

    # `[batch, rows]`, true for each row that the server is told is real.
    mask: Tensor
    # `[batch, rows]`, the row of the client's batch that each came from, and -1 for one that is made up.
    source_indices: Tensor
    secret: SecureGenerator
    # `[batch, length]`, the tokens that the model is given.
    token_ids: Tensor
    message: Site = "activation"

    @classmethod
    def from_mask(cls, mask: Tensor, secret: SecureGenerator, token_ids: Tensor | None = None) -> "DefenseContext":
        source_indices = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        token_ids = torch.zeros_like(source_indices) if token_ids is None else token_ids
        return cls(mask.bool(), source_indices.where(mask.bool(), -1), secret, token_ids)

    def select_real_rows(self, rows: Tensor, min_index: int = 0) -> tuple[Tensor, Tensor]:
        """Return the `[count, width]` rows of `[batch, rows, width]` with a token from `min_index` on, and the ids."""
        is_real = self.source_indices >= min_index
        return rows[is_real], self.token_ids.gather(1, self.source_indices.clamp_min(0))[is_real]

    def draw_key(self, name: str, scope: KeyScope, rows: Tensor) -> Tensor:
        """Return uniform numbers in the shape of `[batch, rows, width]` `rows`, equal for the rows of one `scope`."""
        batch_size, row_count, width = rows.shape
        generator = self.secret.derive_for_run(name) if scope == "run" else self.secret
        shape = (1 if scope == "run" else batch_size, row_count if scope == "row" else 1, width)
        return generator.uniform(*shape).expand_as(rows)

    def add_rows(self, count: int) -> None:
        """Record that a defense appended `count` synthetic rows, which the server treats as real."""
        if (rows := len(self.mask) * (self.mask.shape[1] + count)) > MAX_ROWS:
            raise InputError(
                f"A defense fills a step to {rows:,} rows, of at most {MAX_ROWS:,}. "
                "Lower its size, or send fewer sequences in a step."
            )
        self.mask, self.source_indices = (
            pad(self.mask, (0, count), value=True),
            pad(self.source_indices, (0, count), value=-1),
        )


@dataclass(frozen=True)
class DefenseProperties:
    """What a defense declares in an optional attribute `properties`. The runtime and the attacks adapt by these."""

    # What its `apply` takes and returns: a string, `[batch, length]` token ids, or `[batch, rows, width]` rows.
    acts_on: Literal["text", "tokens", "rows"] = "rows"
    # Why a transformer block cannot run on its output. It then needs a codec before it.
    incompatibility_reason: str | None = None
    # Its scheme keeps the output exact by means outside this runtime, so an audit applies it only to the view.
    is_secret_key: bool = False
    # It sends each frame's rows in a secret order, and changes nothing else.
    shuffles_rows: bool = False
    # It appends filler rows up to a multiple of this length, and changes nothing else.
    padding_multiple: int | None = None
    # It puts made-up rows among the real ones.
    adds_decoys: bool = False
    # It multiplies each row by a secret factor, so the server must commute with that.
    scales_rows: bool = False
    # It mixes each row with one of this many earlier rows.
    mixing_pool_size: int | None = None
    # It has `decoys` and `correct_gradient`, which need the server's blocks in the client's process.
    corrects_gradient: bool = False
    # It has `bits` and `compute_codes`, so the sender applies it while it encodes the frame.
    is_transport_quantizer: bool = False
    # It has `width` and `warmup`, and replaces the server's blocks by the latent system.
    is_codec: bool = False
    # It is known to leak, and runs only in a preset that reproduces that leak.
    is_reproduction_only: bool = False
    # It limits the L2 norm of each row, or of each whole frame, to this.
    max_row_norm: float | None = None
    max_frame_norm: float | None = None
    # After any such limit, it adds independent Gaussian noise with this standard deviation to every entry.
    gaussian_std: float | None = None


class Defense(Protocol):
    """A defense of rows acts on `activation`, unless an attribute `messages` or the setting `on=` names other sites.

    A trainable one is an `nn.Module`, and has `forward` in place of `apply`. docs/custom-defenses.md lists the optional
    methods.
    """

    def apply(self, values: Any, context: DefenseContext, /) -> Any:
        """Transform what `DefenseProperties.acts_on` names. Gradients flow back through rows."""


@runtime_checkable
class Reversible(Protocol):
    """A defense of `activation` that the client inverts on the `response`."""

    def undo(self, rows: Tensor) -> Tensor: ...


@runtime_checkable
class SpanReplacer(Protocol):
    """A defense of text that replaces spans by values that do not reveal them, and changes nothing else."""

    def iter_replaced_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each span of `text` that `apply` replaces."""


def compute_root_mean_square(rows: Tensor) -> Tensor:
    """Reduce `[..., width]` to `[..., 1]`, without a gradient."""
    return rows.detach().float().square().mean(-1, keepdim=True).sqrt().to(rows.dtype)
