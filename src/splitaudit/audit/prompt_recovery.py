"""`recover --prompt`: send one text across a cut, and read it as the server could."""

import torch

from splitaudit.attacks.base import Guess, find_attack, run_attack
from splitaudit.attacks.recovery import Recovered, load_attacker
from splitaudit.audit.plan import MAX_WINDOW_LENGTH
from splitaudit.common.scratch import create_scratch_directory
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import RecoverOptions
from splitaudit.corpus.partition import Partitioner, SampleSize, SequenceFormat
from splitaudit.corpus.reading import Text
from splitaudit.corpus.scanning import scan_corpus
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.runtime.deployment import check_defenses, compute_window_length
from splitaudit.runtime.memory_plan import fit_to_memory
from splitaudit.simulation.baselines import run_baseline_system
from splitaudit.simulation.cache import AuditCache


def recover_prompt(options: RecoverOptions) -> Recovered:
    """Return what the attack reads from the activations of `options.prompt`, without a chat template's tokens."""
    assert options.model and options.cut and options.prompt
    system = SystemConfig(options.model, options.cut, "inference", options.device, "auto", tuple(options.defense), 1)
    attack, tokenizer = find_attack(options.attack), load_tokenizer(system.model)
    check_defenses(system, is_audit=True)
    system, _ = fit_to_memory(system, is_audit=True)
    texts = [Text(options.prompt)]
    sequence_format = SequenceFormat(min(compute_window_length(system), MAX_WINDOW_LENGTH), answer_tokens=0)
    partitioner = Partitioner(texts, tokenizer, scan_corpus(texts, {}), sequence_format, seed=0)
    split = partitioner.draw_partition(SampleSize(1), SampleSize(0), 1.0)
    attacker_model = options.attacker_model or system.model
    knowledge = load_attacker(attacker_model, tokenizer, system.cut, system.device, system.defenses)
    with create_scratch_directory(None) as directory:
        capture, _ = run_baseline_system(system, split, AuditCache(directory), records_all=True)
        guesses = [guess.sort_rows() for guess in run_attack(attack, capture.view, "forward", knowledge)]
    # The truth only selects the rows that are shown.
    rows = [torch.from_numpy(truth.list_private_indices()) for truth in capture.truths]
    token_ids = torch.cat([guess.tokens[indices] for guess, indices in zip(guesses, rows, strict=True)])
    confidence = torch.cat([guess.confidence[indices] for guess, indices in zip(guesses, rows, strict=True)])
    return Recovered.from_guess(Guess(token_ids, confidence), tokenizer)
