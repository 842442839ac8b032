"""What the recovered text says about each sequence's first token, before any row is compared."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.standard.precompute import get_first_rows
from splitaudit.attacks.standard.prior import ROWS_PER_BATCH, get_first_token_prior, get_line_start_prior
from splitaudit.attacks.standard.settings import FirstTokenSettings
from splitaudit.attacks.standard.token_index import compute_key_cosines
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.devices import scale_batch_size
from splitaudit.models.parts import ClientModel

# Callers score the whole vocabulary for this many sequences at a time.
SEQUENCES_PER_BATCH = 64


class FirstTokenPrior:
    """A Dirichlet process over the traffic's first tokens, and the model's likelihood of each second token.

    Args:
        token_ids: `[row_count]`, the current guess.
        weights: `[sequence_count]`, how much each current first token counts. A sequence's own never counts for it.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        layout: RaggedLayout,
        token_ids: Tensor,
        weights: Tensor,
        settings: FirstTokenSettings,
    ) -> None:
        self._knowledge, self._settings = knowledge, settings
        self._first_ids, self._weights = token_ids[layout.starts], weights
        self._second_ids = token_ids[layout.starts + (layout.lengths > 1)]
        self._tables = _get_tables(knowledge)
        vocabulary_size, case_classes = knowledge.scorer.vocabulary_size, knowledge.token_case_classes
        self._counts = self._first_ids.bincount(weights, vocabulary_size).float()
        later_counts = token_ids[layout.index_in_sequence > 0].bincount(minlength=vocabulary_size).float().sqrt()
        # A word that occurs in the text may also start a document, where it has no leading space.
        later_counts += torch.zeros_like(later_counts).index_add_(0, _get_unspaced_ids(knowledge), later_counts)
        components = [get_first_token_prior(knowledge).exp(), get_line_start_prior(knowledge), later_counts]
        base = later_counts.new_tensor(settings.prior_weights) @ normalize(torch.stack(components), p=1)
        # Documents tend to start alike in spacing and case. Each distinct token counts once.
        distinct_counts = self._counts.clamp_max(1)
        class_masses = case_classes.bincount(base).float().clamp_min(1e-9)
        class_counts = case_classes.bincount(distinct_counts).float() + settings.case_smoothing * class_masses
        self._base_counts = base * (class_counts / class_masses)[case_classes]

    def compute_log_prior(self, sequences: Tensor) -> Tensor:
        """Return `[len(sequences), vocabulary_size]` log-probabilities, up to a constant."""
        counts = self._counts.repeat(len(sequences), 1)
        counts.scatter_add_(1, self._first_ids[sequences, None], -self._weights[sequences, None])
        # The discount keeps two equal errors from confirming each other.
        return counts.sub_(self._settings.count_discount).relu_().add_(self._base_counts).log_()

    def compute_bigram_scores(self, sequences: Tensor) -> Tensor:
        """Return `[len(sequences), vocabulary_size]`: the log-probability of the second token after each token."""
        embeddings = self._knowledge.full_model.head.weight[self._second_ids[sequences]]
        logits = embeddings.float() @ self._tables["states"].float().T
        return logits.sub_(self._tables["normalizers"]).clamp_min_(self._settings.min_bigram_score)

    def score_candidates(self, sequences: Tensor, candidate_ids: Tensor) -> Tensor:
        """Return the sum of both scores for `[len(sequences), candidate_count]` first token ids."""
        batches = zip(sequences.split(SEQUENCES_PER_BATCH), candidate_ids.split(SEQUENCES_PER_BATCH), strict=True)
        return torch.cat(
            [
                (self.compute_log_prior(batch) + self.compute_bigram_scores(batch)).gather(1, ids)
                for batch, ids in batches
            ]
        )


def score_next_tokens(knowledge: Knowledge, candidate_ids: Tensor, next_ids: Tensor) -> Tensor:
    """Return the log-probability of `[row_count]` `next_ids` after each of `[row_count, candidate_count]` tokens."""
    tables = _get_tables(knowledge)
    embeddings = knowledge.full_model.head.weight[next_ids].float()
    return compute_key_cosines(tables["states"], embeddings, candidate_ids) - tables["normalizers"][candidate_ids]


def _get_tables(knowledge: Knowledge) -> Tensors:
    """Return each token's final state and the log-sum-exp of its logits."""

    @torch.no_grad()
    def compute_tables() -> Tensors:
        # The blocks before the cut have already run on every first token.
        model, first_rows = (
            ClientModel(knowledge.model, range(knowledge.server_block_range.start)),
            get_first_rows(knowledge),
        )

        def compute_last_states(input_ids: Tensor) -> Tensor:
            inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
            return model(lambda _: first_rows[input_ids], **inputs)[:, -1]

        batch_size = min(scale_batch_size(ROWS_PER_BATCH, knowledge.device), model.head.max_rows_per_call)
        batches = torch.arange(len(first_rows), device=knowledge.device)[:, None].split(batch_size)
        states = torch.cat([compute_last_states(batch) for batch in batches]) * (model.head.constant_slope or 1)
        normalizers = [(batch @ model.head.weight.T).float().logsumexp(-1) for batch in states.split(batch_size)]
        return {"states": states, "normalizers": torch.cat(normalizers)}

    name = "bigram tables"
    if name not in knowledge.cache:
        knowledge.cache[name] = load_or_compute(knowledge, name, compute_tables)
    return knowledge.cache[name]


def _get_unspaced_ids(knowledge: Knowledge) -> Tensor:
    """Return `[vocabulary_size]`: the first token of each token's text, without its leading space."""
    if "unspaced ids" not in knowledge.cache:
        tokenizer, vocabulary_size = knowledge.tokenizer.backend_tokenizer, knowledge.scorer.vocabulary_size
        texts = tokenizer.decode_batch([[token_id] for token_id in range(vocabulary_size)])
        encodings = tokenizer.encode_batch([text.lstrip() for text in texts], add_special_tokens=False)
        token_ids = [encoding.ids[0] if encoding.ids else index for index, encoding in enumerate(encodings)]
        knowledge.cache["unspaced ids"] = torch.tensor(token_ids, device=knowledge.device).clamp_max(
            vocabulary_size - 1
        )
    return knowledge.cache["unspaced ids"]
