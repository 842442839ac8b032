"""Real servers on loopback: in a thread, or as the command in a process of its own."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager

from splitaudit.config.options import ServeOptions
from splitaudit.runtime.deployment import build_server
from splitaudit.runtime.transport import Listener


@contextmanager
def start_server(model, keys, cut="1:3", change=None, **options):
    serve_options = ServeOptions(model=model, cut=cut, keys=keys / "server", port=0, **options)
    server = build_server(serve_options)
    if change:
        change(server)
    listener = Listener(server, serve_options)
    thread = threading.Thread(target=listener.serve_forever)
    thread.start()
    try:
        yield {"server": listener.address, "keys": keys / "client"}
    finally:
        listener.shutdown()
        thread.join()


def format_flags(options):
    pairs = [(key, item) for key, value in options.items() for item in (value if isinstance(value, list) else [value])]
    return [f"--{key.replace('_', '-')}={value}" for key, value in pairs]


@contextmanager
def start_command(name, options, *extra_arguments):
    arguments = [sys.executable, "-m", "splitaudit", name, *format_flags(options), *extra_arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()
