"""The activation of every vocabulary entry in a few contexts of public text."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.public_text import get_auxiliary_tokens
from splitaudit.models.candidate_forward import RaggedLayout

CONTEXT_LENGTHS = (11, 23)


def get_key_table(knowledge: Knowledge) -> Tensor:
    """Return `[context_count, vocabulary_size, hidden_size]`: each token's row after each context."""

    def compute_table() -> Tensors:
        scorer = knowledge.scorer
        candidate_ids = torch.arange(scorer.vocabulary_size, device=scorer.device)
        tables = []
        for text, length in zip(get_auxiliary_tokens(knowledge), CONTEXT_LENGTHS, strict=False):
            token_ids = text[: length + 1]
            row_indices = torch.full_like(candidate_ids, len(token_ids) - 1)
            layout = RaggedLayout.from_tokens(token_ids[None])
            tables.append(scorer.compute_candidate_activations(layout, token_ids, row_indices, candidate_ids))
        return {"table": torch.stack(tables)}

    return load_or_compute(knowledge, f"key table at {knowledge.server_block_range.start}", compute_table)["table"]
