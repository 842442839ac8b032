"""A stored run resumes with its stored sizes."""

import json

import pytest
import torch

import splitaudit
from splitaudit import InputError


def read_sizes(directory):
    record = json.loads((directory / "run.json").read_text())
    return {name: record[name] for name in ("length", "documents", "steps")}


@pytest.mark.parametrize("seeds", [1, 2])
def test_audit_uses_stored_sizes_unless_given(model, data, tmp_path, seeds):
    options = {"model": model, "data": data, "cut": 1, "only": "forward", "seeds": seeds, "out": tmp_path}
    sizes = {"length": 9, "documents": 5, "steps": 1}
    expected = splitaudit.audit(**options, **sizes)
    assert splitaudit.audit(**options).setup == expected.setup
    assert read_sizes(tmp_path) == sizes
    with pytest.raises(InputError, match="another length"):
        splitaudit.audit(**options, length=10)


def test_capture_audit_accepts_stored_sizes(tmp_path):
    with splitaudit.record(tmp_path / "capture", mode="inference") as capture:
        capture.add(activation=torch.randn(8, 6, 4), input_ids=torch.randint(9, (8, 6)))
    options = {"capture": tmp_path / "capture", "only": "forward", "out": tmp_path / "out"}
    expected = splitaudit.audit(**options)
    record_path = tmp_path / "out/run.json"
    sizes = {"length": 31, "documents": 255, "steps": 127}
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | sizes))
    assert splitaudit.audit(**options).verdict == expected.verdict
    assert read_sizes(tmp_path / "out") == sizes


def test_train_resumes_with_stored_length(run_options, tmp_path):
    splitaudit.train(**run_options | {"steps": 1}, length=9, out=tmp_path)
    assert splitaudit.train(**run_options | {"steps": 2}, out=tmp_path).resumed_at == 1
    assert json.loads((tmp_path / "run.json").read_text())["length"] == 9
    with pytest.raises(InputError, match="another length"):
        splitaudit.train(**run_options, length=10, out=tmp_path)
