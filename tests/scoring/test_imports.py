"""Stored predictions can be scored without the libraries that run a model."""

import subprocess
import sys

IMPORT_SCRIPT = """
import importlib, pkgutil, sys
for name in ("splitaudit.scoring", "splitaudit.results"):
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
        importlib.import_module(f"{name}.{module.name}")
print(*sys.modules)
"""


def test_scoring_and_results_import_neither_torch_nor_transformers():
    module_names = set(subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True).split())
    assert {"splitaudit.scoring.verdict", "splitaudit.results.schema"} <= module_names
    assert not {"torch", "transformers"} & module_names
