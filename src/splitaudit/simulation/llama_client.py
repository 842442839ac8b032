"""The client of an audit whose model runs in llama.cpp."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from splitaudit.common.wire import Message
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.importers.llama_cpp import LlamaRunner
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.defended_batch import DefendedBatch
from splitaudit.simulation.step_recorder import StepRecorder


class LlamaClient:
    """Has the inference methods of `Client`. Of the defenses, it runs those of text."""

    device = torch.device("cpu")

    def __init__(
        self, runner: LlamaRunner, defenses: DefensePipeline, secret: SecureGenerator, recorder: StepRecorder
    ) -> None:
        self.runner = runner
        self.defenses = defenses
        self.secret = secret
        self.byte_count = 0
        self._recorder = recorder

    def evaluate(self, batch: Batch, gradient_scale: None = None) -> Tensor:
        """Return `[batch_size]`, the summed loss of each sequence."""
        defended = self._defend_batch(batch, "right")
        sent, losses, sequences = defended.sent, torch.zeros(len(batch.mask)), []
        for index, (columns, targets) in enumerate(zip(*defended.get_scored_rows(), strict=True)):
            start = 0
            for logits in self.runner.decode_tokens(sent.input_ids[index, sent.mask[index]].tolist()):
                is_in_batch = (columns >= start) & (columns < start + len(logits))
                losses[index] += cross_entropy(
                    logits[columns[is_in_batch] - start], targets[is_in_batch], reduction="sum"
                )
                start += len(logits)
            sequences.append(self.runner.end_sequence())
        self._record_step(defended, sequences)
        return losses

    def generate(self, prompts: Batch, token_count: int) -> list[list[int]]:
        """Return up to `token_count` greedy tokens for each left-padded prompt."""
        defended = self._defend_batch(prompts, "left")
        answers, sequences = [], []
        for token_ids, mask in zip(defended.sent.input_ids, defended.sent.mask, strict=True):
            answers.append(self.runner.generate_tokens(token_ids[mask].tolist(), token_count))
            sequences.append(self.runner.end_sequence())
        sent_ids = pad_sequence([torch.tensor(answer)[:-1] for answer in answers], True, -1)
        self._record_step(defended.append_answers(sent_ids.clamp_min(0), sent_ids >= 0), sequences)
        return answers

    def _defend_batch(self, batch: Batch, side: str) -> DefendedBatch:
        return DefendedBatch.from_batch(batch, self.defenses, self.secret.derive(str(batch.input_ids.tolist())), side)

    def _record_step(self, defended: DefendedBatch, sequences: list[dict[Message, Tensor]]) -> None:
        mask = defended.sent.mask
        step: dict[str, Tensor] = {"attention_mask": mask}
        for message in sequences[0]:
            rows = torch.cat([sequence[message] for sequence in sequences])
            step[message] = rows.new_zeros(*mask.shape, rows.shape[1]).index_put((mask,), rows)
            self.byte_count += rows.nbytes
        self._recorder.add(**step)
        self._recorder.add_truth(defended.build_truth(DefenseContext.from_mask(mask, self.secret).source_indices))
