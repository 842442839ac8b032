import pytest

import splitaudit
from splitaudit import InputError

SOURCE = """
from dataclasses import dataclass

import torch

from splitaudit.attacks.base import Guess
from splitaudit.attacks.standard import run_standard_attack


@dataclass
class FirstRows:
    count: int = 1000

    def __call__(self, traffic, knowledge):
        guess = run_standard_attack(traffic, knowledge)
        return Guess(guess.tokens.where(traffic.layout.positions < self.count, 0), guess.confidence)


def guess_zeros(traffic, knowledge):
    return Guess(torch.zeros_like(traffic.layout.rows), torch.zeros(len(traffic.layout.rows)))


class NotCallable:
    pass
"""


@pytest.fixture
def attack_file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def test_attack_from_a_file_runs_in_audit_and_recover(run_options, attack_file, tmp_path):
    spec = f"{attack_file}:FirstRows:count=12"
    options = run_options | {"steps": 0, "length": 16, "only": "forward", "out": tmp_path / "run"}
    (reading,) = splitaudit.audit(**options, attack=spec).channels["forward"].readings
    assert reading.attack == spec and reading.recovered["tokens"].rate == pytest.approx(0.75)
    assert splitaudit.verify(tmp_path / "run").ok
    recovered = splitaudit.recover(tmp_path / "run/private/held-out.capture", attack=f"{attack_file}:guess_zeros")
    assert [sequence.token_ids for sequence in recovered] == [[0] * 16] * 16


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "Name the class in .*MyAttack"),
        (":FirstRow", "FirstRows"),
        (":FirstRows:cuont=1", "count"),
        (":guess_zeros:count=1", "has no settings"),
        (":NotCallable", "__call__"),
        (".absent.py:FirstRows", "There is no file"),
    ],
)
def test_invalid_attack_file_is_rejected_with_the_reason(run_options, attack_file, suffix, message):
    with pytest.raises(InputError, match=message):
        splitaudit.audit(**run_options, attack=f"{attack_file}{suffix}")
