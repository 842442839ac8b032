"""Input past a stated limit is rejected, by a process with too little memory to load it."""

import json
import os
import struct
import subprocess
import sys

import pytest
import tiny
import torch

import splitaudit
from splitaudit.models import parts

MEMORY_CAPPED_SCRIPT = """
import json, resource, sys
import splitaudit, splitaudit.sweeps.sweep
from transformers import AutoTokenizer
used_bytes = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 2**29,) * 2)
for name, options in json.loads(sys.argv[1]):
    try:
        getattr(splitaudit, name)(**options)
    except splitaudit.InputError as error:
        print(json.dumps(str(error)))
"""


def write_sparse_file(path, size, prefix=b""):
    path.write_bytes(prefix)
    os.truncate(path, len(prefix) + size)
    return str(path)


def record_minimal_capture(path):
    with splitaudit.record(path) as recorder:
        recorder.add(activation=torch.ones(1, 2, 4), input_ids=tiny.draw_token_ids(1, 2))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="The memory cap needs /proc and RLIMIT_DATA.")
def test_oversized_input_is_rejected_under_a_memory_cap(tmp_path, run_options):
    run_options = run_options | {"data": str(run_options["data"])}
    (tmp_path / "deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    (tmp_path / "dotted.toml").write_text("a" + ".a" * 50_000 + " = 1")
    (tmp_path / "deep.jsonl").write_text("[" * 10**6)
    (tmp_path / "line.txt").write_text("a" * (2**24 + 2))
    (tmp_path / "grid.toml").write_text("[grid]\n" + "".join(f"{key} = {[*range(999)]}\n" for key in ("seed", "steps")))
    write_sparse_file(record_minimal_capture(tmp_path / "manifest") / "manifest.json", 2**33)
    tensor_index = {"0.activation": {"dtype": "F16", "shape": [2**12, 2**12, 1], "data_offsets": [0, 2**25]}}
    header = json.dumps(tensor_index).encode()
    write_sparse_file(
        record_minimal_capture(tmp_path / "rows") / "view" / "00000000.safetensors",
        2**25,
        struct.pack("<Q", len(header)) + header,
    )
    cases = {
        "128 KiB": ("audit", {"config": write_sparse_file(tmp_path / "large.toml", 2**33)}),
        "16 deep": ("audit", {"config": f"{tmp_path}/deep.toml"}),
        "256 dots": ("audit", {"config": f"{tmp_path}/dotted.toml"}),
        "2,048 MiB": ("audit", run_options | {"data": write_sparse_file(tmp_path / "large.txt", 2**33)}),
        "characters": ("audit", run_options | {"data": f"{tmp_path}/line.txt"}),
        "deep.jsonl": ("audit", run_options | {"data": f"{tmp_path}/deep.jsonl"}),
        "manifest": ("audit", {"capture": f"{tmp_path}/manifest"}),
        "1,048,576 rows": ("audit", {"capture": f"{tmp_path}/rows"}),
        "10,000 cells": ("sweep", {"study": f"{tmp_path}/grid.toml", "out": f"{tmp_path}/out"}),
    }
    command = [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, json.dumps([*cases.values()])]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert process.returncode == 0, process.stderr
    for expected_phrase, message in zip(cases, process.stdout.splitlines(), strict=True):
        assert expected_phrase in message


def test_audit_computes_logits_in_bounded_chunks(run_options, tmp_path, monkeypatch):
    logit_row_counts = []

    def record_logit_row_count(module, args, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == tiny.VOCABULARY and output.dim() == 3:
            logit_row_counts.append(output.shape[0] * output.shape[1])

    (tmp_path / "long.txt").write_text(run_options["data"].read_text().replace("\n", " "))
    options = run_options | {"data": tmp_path / "long.txt", "short": "pack", "length": 60, "documents": 4, "steps": 1}
    # The first audit precomputes the model's statistics, so that the hook does not see that work.
    splitaudit.audit(**options)
    monkeypatch.setattr(parts, "MAX_LOGITS_PER_CALL", 48 * tiny.VOCABULARY)
    with torch.nn.modules.module.register_module_forward_hook(record_logit_row_count):
        report = splitaudit.audit(**options)
    assert report.channels["gradient"].leaks and max(logit_row_counts) == 48
