"""A small but real OpenAI-compatible server, on which the quick tests run the chat and serving suites.

It runs ``tiny:chat`` in transformers, so it needs nothing but Python. It is there to test the checks. It stands in for
no other server, and the dialects are tested on the real ones in tests/integration.

Each name in ``faults.MODELS`` and ``faults.READERS`` is one of its models, so ``--served-model`` switches a fault on.
"""

import atexit
import contextlib
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from inferdiff.models.tiny_chat import write_tiny_chat


@contextlib.contextmanager
def toy_server(folder):
    """Serves the checkpoint in this folder on loopback, in a process of its own. Yields its URL."""
    command = [sys.executable, "-m", "toy_server", str(folder)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the toy server did not start"
            yield url
        finally:
            process.kill()


@functools.cache
def shared_url():
    """The URL of one server for all tests of this process, since a start takes seconds."""
    exits = contextlib.ExitStack()
    atexit.register(exits.close)
    folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
    write_tiny_chat(folder)
    return exits.enter_context(toy_server(folder))
