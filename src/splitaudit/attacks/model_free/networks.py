"""The decoy study's probe networks. Each holds independent copies, which share their input and train as one batch."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, layer_norm, max_pool2d, normalize, scaled_dot_product_attention

from splitaudit.attacks.model_free.features import NEIGHBOR_COUNT, Features

INVARIANT_WIDTH = 44
GRAPH_BLOCK_COUNT = 3
# Twice the hidden size of a large model would give a probe of a billion parameters.
MAX_COORDINATE_WIDTH = 3072
TRANSFORMER_WIDTH = 64
TRANSFORMER_LAYER_COUNT = 4
TRANSFORMER_HEAD_COUNT = 8


class BatchedLinear(nn.Module):
    """Independent linear layers, from `[copy_count or 1, ..., input_width]` to `[copy_count, ..., output_width]`."""

    def __init__(self, copy_count: int, input_width: int, output_width: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(input_width)
        self.weight = nn.Parameter(torch.empty(copy_count, input_width, output_width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(copy_count, 1, output_width))

    def forward(self, rows: Tensor) -> Tensor:
        flat_rows = rows.flatten(1, -2).expand(len(self.weight), -1, -1)
        return torch.baddbmm(self.bias, flat_rows, self.weight).unflatten(1, rows.shape[1:-1])


class ProbeBackbone(nn.Module):
    """Maps `Features` to `[copy_count, frame_count, length, width]`.

    A subclass is constructed from `copy_count` and a `sample` of features, which determines its input width.
    """

    width: int


class CoordinateBackbone(ProbeBackbone):
    """One hidden layer on the coordinates and invariants of each row."""

    def __init__(self, copy_count: int, sample: Features) -> None:
        super().__init__()
        self.width = min(MAX_COORDINATE_WIDTH, max(64, 2 * sample.coordinates.shape[2]))
        self.input_layer = BatchedLinear(copy_count, sample.concatenate_columns().shape[-1], self.width)

    def forward(self, features: Features) -> Tensor:
        return gelu(self.input_layer(_apply_layer_norm(features.concatenate_columns()[None])))


class InvariantBackbone(ProbeBackbone):
    """One hidden layer on the invariants of each row."""

    width = INVARIANT_WIDTH

    def __init__(self, copy_count: int, sample: Features) -> None:
        super().__init__()
        self.input_layer = BatchedLinear(copy_count, sample.invariants.shape[2], self.width)

    def forward(self, features: Features) -> Tensor:
        return gelu(self.input_layer(_apply_layer_norm(features.invariants[None])))


class GraphBackbone(InvariantBackbone):
    """Message passing between the rows of a frame, with squared cosines as edge weights."""

    def __init__(self, copy_count: int, sample: Features) -> None:
        super().__init__(copy_count, sample)
        self.blocks = nn.ModuleList(
            _build_mlp(copy_count, 4 * self.width, self.width, self.width) for _ in range(GRAPH_BLOCK_COUNT)
        )

    def forward(self, features: Features) -> Tensor:
        hidden = super().forward(features)
        frame_count, length = features.mask.shape
        pair_mask = features.mask[:, None] & ~torch.eye(length, dtype=torch.bool, device=hidden.device)
        adjacency = normalize(features.cosines.square() * pair_mask, p=1, dim=-1).to(hidden.dtype)
        # Max pooling covers only the heaviest edges, because the other weights are too small to give the maximum.
        edge_weights, neighbor_indices = adjacency.topk(min(NEIGHBOR_COUNT, length))
        neighbor_indices = neighbor_indices + length * torch.arange(frame_count, device=hidden.device)[:, None, None]
        for block in self.blocks:
            one_hop = adjacency @ hidden
            two_hop = adjacency @ one_hop
            pooled = _max_pool_neighbors(hidden, edge_weights, neighbor_indices)
            hidden = hidden + block(torch.cat([hidden, one_hop, two_hop, pooled], -1))
        return hidden


def _max_pool_neighbors(hidden: Tensor, edge_weights: Tensor, neighbor_indices: Tensor) -> Tensor:
    """Compute the elementwise maximum over each row's weighted neighbors. The backward pass visits only the maxima.

    Args:
        hidden: `[copy_count, frame_count, length, width]`.
        edge_weights: `[frame_count, length, neighbor_count]`.
        neighbor_indices: The same shape, indexing the `frame_count * length` rows.

    Returns:
        A tensor of the shape of `hidden`.
    """
    rows = hidden.movedim(0, 2).flatten(2).flatten(0, 1)
    edge_weights = edge_weights.flatten(0, 1)
    neighbor_indices = neighbor_indices.flatten(0, 1)
    neighbors = embedding(neighbor_indices, rows.detach()).mul_(edge_weights[..., None])
    # On a CPU, pooling finds the argmax several times as fast as `max` does.
    _, argmax = max_pool2d(neighbors[:, None].movedim(3, 1), (1, edge_weights.shape[1]), return_indices=True)
    argmax = argmax.flatten(1)
    maxima = edge_weights.gather(1, argmax) * rows.gather(0, neighbor_indices.gather(1, argmax))
    return maxima.view(hidden.movedim(0, 2).shape).movedim(2, 0)


class TransformerBackbone(ProbeBackbone):
    """A transformer encoder over the rows of a frame."""

    width = TRANSFORMER_WIDTH

    def __init__(self, copy_count: int, sample: Features) -> None:
        super().__init__()
        self.input_layer = BatchedLinear(copy_count, sample.concatenate_columns().shape[-1], self.width)
        self.layers = nn.ModuleList(_EncoderLayer(copy_count, self.width) for _ in range(TRANSFORMER_LAYER_COUNT))

    def forward(self, features: Features) -> Tensor:
        hidden = self.input_layer(_apply_layer_norm(features.concatenate_columns()[None]))
        attention_mask = features.mask.repeat(len(hidden), 1)[:, None, None]
        for layer in self.layers:
            hidden = layer(hidden, attention_mask)
        return _apply_layer_norm(hidden)


class _EncoderLayer(nn.Module):
    def __init__(self, copy_count: int, width: int) -> None:
        super().__init__()
        self.qkv_projection = BatchedLinear(copy_count, width, 3 * width)
        self.output_projection = BatchedLinear(copy_count, width, width)
        self.mlp = _build_mlp(copy_count, width, 2 * width, width)

    def forward(self, hidden: Tensor, attention_mask: Tensor) -> Tensor:
        projected = self.qkv_projection(_apply_layer_norm(hidden)).flatten(0, 1)
        query, key, value = projected.unflatten(2, (3, TRANSFORMER_HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, attention_mask)
        hidden = hidden + self.output_projection(attended.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.mlp(_apply_layer_norm(hidden))


NETWORKS = {
    "coordinate": CoordinateBackbone,
    "invariant": InvariantBackbone,
    "graph": GraphBackbone,
    "transformer": TransformerBackbone,
}


def _build_mlp(copy_count: int, input_width: int, hidden_width: int, output_width: int) -> nn.Module:
    return nn.Sequential(
        BatchedLinear(copy_count, input_width, hidden_width),
        nn.GELU(),
        BatchedLinear(copy_count, hidden_width, output_width),
    )


def _apply_layer_norm(rows: Tensor) -> Tensor:
    return layer_norm(rows, rows.shape[-1:])
