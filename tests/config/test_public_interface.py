"""Typed signatures, frozen configuration objects, and plug-ins that are one file each."""

import dataclasses
import inspect
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

import splitaudit
from splitaudit.config.objects import DataConfig, Policy, SystemConfig, ThreatModel
from splitaudit.config.options import AuditOptions

REQUIRED_OPTIONS = {"model": "m", "cut": 1, "data": "d"}
ATTACK_SOURCE = '''
import torch
from splitaudit.attacks.base import Guess

def guess_zero(traffic, knowledge):
    """Guess token 0."""
    return Guess(torch.zeros_like(traffic.layout.rows), torch.zeros(len(traffic.layout.rows)))

ATTACK = guess_zero
'''
DEFENSE_SOURCE = '''
from dataclasses import dataclass

@dataclass
class Shrink:
    """Scale every row."""
    factor: float = 0.5

    def apply(self, rows, context):
        return rows * self.factor

DEFENSE = Shrink
'''


def test_stub_matches_the_options():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/write_stub.py"))
    assert script["STUB_PATH"].read_text() == script["build_stub"](), "Run python scripts/write_stub.py."


def test_audit_signature_lists_every_option():
    assert list(inspect.signature(splitaudit.audit).parameters) == ["config", *AuditOptions.model_fields]


def test_importing_the_audit_package_keeps_the_audit_function():
    from splitaudit.audit.runner import run_audit

    assert inspect.isfunction(run_audit) and inspect.isfunction(splitaudit.audit)


@pytest.mark.parametrize("config_class", [SystemConfig, DataConfig, ThreatModel, Policy])
def test_configuration_objects_are_frozen(config_class):
    config = config_class.from_options(AuditOptions.parse(REQUIRED_OPTIONS))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(config, dataclasses.fields(config)[0].name, None)


def test_replace_values_validates_the_copy():
    options = AuditOptions.parse(REQUIRED_OPTIONS)
    assert options.replace_values(seed=3).seed == 3
    with pytest.raises(ValidationError):
        options.replace_values(steps=-1)


def test_new_attack_and_defense_files_need_no_other_edit(model, data, tmp_path):
    package = shutil.copytree(Path(splitaudit.__file__).parent, tmp_path / "splitaudit")
    (package / "attacks/guess_zero.py").write_text(ATTACK_SOURCE)
    (package / "defenses/shrink.py").write_text(DEFENSE_SOURCE)
    arguments = ["--model", model, "--data", data, "--cut=2", "--steps=0", "--documents=4", "--only=forward"]
    arguments += ["--attack=guess-zero", "--attack=standard", "--defense=shrink:factor=0.9"]
    command = [sys.executable, "-m", "splitaudit", "audit", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "by guess-zero" in result.stdout and "shrink:factor=0.9" in result.stdout
