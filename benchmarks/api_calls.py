"""Call splitaudit's Python functions in order, and print the total seconds. speed.py runs it."""

import argparse
import json
import time
from contextlib import suppress
from importlib import import_module

import splitaudit

# The functions import these lazily. A program imports them once, so they are loaded before the timer starts.
# The last is the second's name in version 0.1.0.
LAZY_MODULES = ("splitaudit.runtime.jobs", "splitaudit.sweeps.sweep", "splitaudit.studies.sweep")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=json.loads, help="a JSON list of [function name, keyword arguments]")
    calls = parser.parse_args(arguments).calls
    for name in LAZY_MODULES:
        with suppress(ModuleNotFoundError):
            import_module(name)
    start_time = time.perf_counter()
    for function_name, keyword_arguments in calls:
        getattr(splitaudit, function_name)(**keyword_arguments)
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()
