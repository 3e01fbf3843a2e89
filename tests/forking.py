"""Runs scripts as an interpreter without inferdiff would, each in a fork of one process that has imported torch."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

_NO_THREADS = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""A fork loses a pool's threads, and then waits for them."""
_NOT_STARTED = 70


class Ending(NamedTuple):
    code: int
    output: str


class Forks:
    def __init__(self) -> None:
        command = [sys.executable, __file__]
        pipe = subprocess.PIPE
        self._server = subprocess.Popen(command, env=os.environ | _NO_THREADS, stdin=pipe, stdout=pipe, text=True)

    def run(self, script: Path, *arguments: str | Path, first: str = "") -> Ending:
        """``first`` is code that runs before the script, to plant a fault. It alone may import inferdiff."""
        assert self._server.stdout
        print(json.dumps([first, *map(str, (script, *arguments))]), file=self._server.stdin, flush=True)
        return Ending(*json.loads(self._server.stdout.readline()))

    def close(self) -> None:
        self._server.communicate()


def _run(first: str, *argv: str) -> int:
    """Runs a script in this process, in which inferdiff then cannot be imported. Returns its exit code."""
    sys.argv = list(argv)
    exec(first, {})
    blocked = ["inferdiff", *(name for name in sys.modules if name.startswith("inferdiff."))]
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    try:
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0


def _warm_up() -> None:
    """Makes the imports that transformers puts off until a model is saved, loaded and run."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model("llama", vocab_size=8, hidden_size=64, num_hidden_layers=1)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[3]]), max_new_tokens=1)
    for package in ("ctranslate2", "outlines"):
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
    gc.freeze()


def _serve() -> None:
    _warm_up()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+", errors="replace") as output:
            child = os.fork()
            if child == 0:
                code = _NOT_STARTED
                try:
                    for stream in (1, 2):
                        os.dup2(output.fileno(), stream)
                    tempfile.tempdir = scratch
                    code = _run(*json.loads(line))
                except BaseException:
                    traceback.print_exc()
                finally:
                    sys.stdout.flush()
                    os._exit(code)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            print(json.dumps([code, output.read()]), flush=True)


if __name__ == "__main__":
    _serve()
