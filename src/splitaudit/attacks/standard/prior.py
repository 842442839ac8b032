"""Prior probabilities of tokens, which do not depend on their rows."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.nearest import compute_topk_indices
from splitaudit.attacks.public_text import get_auxiliary_tokens
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.devices import scale_batch_size
from splitaudit.models.parts import ClientModel

ROWS_PER_BATCH = 512
LOGIT_ROWS_PER_CALL = 128
# The number and the length of the auxiliary sequences that a line break is appended to.
PARAGRAPH_COUNT = 64
PARAGRAPH_LENGTH = 12


def get_first_token_prior(knowledge: Knowledge) -> Tensor:
    """Return `[vocabulary_size]` log-probabilities, mixed from the model's, the unigram and the uniform ones."""
    tokenizer = knowledge.tokenizer
    start = next(token_id for token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token_id is not None)

    @torch.no_grad()
    def compute_prior() -> Tensors:
        vocabulary_size, text = knowledge.scorer.vocabulary_size, get_auxiliary_tokens(knowledge)
        logits = knowledge.model(input_ids=text.new_tensor([[start]]), use_cache=False).logits
        first_probabilities = logits[0, 0, :vocabulary_size].float().softmax(-1)
        unigram_probabilities = text.flatten().bincount(minlength=vocabulary_size) / text.numel()
        return {"prior": (0.6 * first_probabilities + 0.2 * unigram_probabilities + 0.2 / vocabulary_size).log()}

    if "opening prior" not in knowledge.cache:
        knowledge.cache["opening prior"] = load_or_compute(knowledge, f"opening prior after {start}", compute_prior)[
            "prior"
        ]
    return knowledge.cache["opening prior"]


def get_line_start_prior(knowledge: Knowledge) -> Tensor:
    """Return `[vocabulary_size]` probabilities of the token after a paragraph, as documents often start like one."""
    line_end = [token for text in ".\n\n" for token in knowledge.tokenizer(text, add_special_tokens=False).input_ids]

    @torch.no_grad()
    def compute_prior() -> Tensors:
        model, text = knowledge.full_model, get_auxiliary_tokens(knowledge)[:PARAGRAPH_COUNT, :PARAGRAPH_LENGTH]
        input_ids = torch.cat([text, text.new_tensor(line_end).expand(len(text), -1)], 1)
        final_states = model(lambda hidden: hidden, input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        return {
            "prior": model.head(final_states[:, -1]).float().softmax(-1).mean(0)[: knowledge.scorer.vocabulary_size]
        }

    return load_or_compute(knowledge, f"prior after {line_end}", compute_prior)["prior"]


def apply_language_prior(
    model: ClientModel,
    layout: RaggedLayout,
    token_ids: Tensor,
    rows: Tensor,
    candidate_ids: Tensor,
    unigram_prior: Tensor,
    count: int,
) -> tuple[Tensor, Tensor]:
    """Add the `count` likeliest tokens to each row's candidates, and score them all.

    Half of the probability is the public model's prediction. The other half is `unigram_prior`, so that a spelling
    which the model finds unlikely is not overruled every time.

    Args:
        token_ids: `[row_count]`, the current guess.
        rows: `[query_count]`, indices into it.
        candidate_ids: `[query_count, candidate_count]`.
        unigram_prior: `[vocabulary_size]`, the token frequencies in the traffic itself.

    Returns:
        The candidates and their log-probabilities, each `[query_count, candidate_count + count]`.
    """
    count = min(count, len(unigram_prior))
    sequences, sequence_indices = layout.sequence[rows].unique(return_inverse=True)
    positions = layout.index_in_sequence[rows]
    prefix_lengths = positions.new_zeros(len(sequences)).scatter_reduce(0, sequence_indices, positions, "amax")
    expanded_ids = candidate_ids.new_empty(len(rows), candidate_ids.shape[1] + count)
    scores = unigram_prior.new_empty(expanded_ids.shape)
    rows_per_call = min(scale_batch_size(LOGIT_ROWS_PER_CALL, rows.device), model.head.max_rows_per_call)
    for batch in prefix_lengths.argsort().split(
        max(1, scale_batch_size(ROWS_PER_BATCH, rows.device) // int(prefix_lengths.max()))
    ):
        offsets = torch.arange(int(prefix_lengths[batch[-1]]), device=token_ids.device)
        input_ids = token_ids[layout.starts[sequences[batch], None] + offsets * (offsets < prefix_lengths[batch, None])]
        final_states = model(lambda hidden: hidden, input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        for pairs in (sequence_indices[:, None] == batch).nonzero().split(rows_per_call):
            query_indices, batch_indices = pairs.T
            logits = model.head(final_states[batch_indices, positions[query_indices] - 1])
            probability = (logits[:, : len(unigram_prior)].float().softmax(-1) + unigram_prior) / 2
            expanded_ids[query_indices] = torch.cat(
                [candidate_ids[query_indices], compute_topk_indices(probability, count)], 1
            )
            scores[query_indices] = probability.gather(1, expanded_ids[query_indices]).log()
    return expanded_ids, scores
