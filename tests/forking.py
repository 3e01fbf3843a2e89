"""Runs scripts as an interpreter without inferdiff would, each in a fork of one process that has imported torch."""

import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

_NO_THREADS = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""A fork loses a pool's threads, and then waits for them."""


class Ending(NamedTuple):
    code: int
    output: str


class Forks:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, __file__], env=os.environ | _NO_THREADS, **pipes)

    def run(self, script, *arguments, first=""):
        """``first`` is code that runs before the script, to plant a fault. It alone may import inferdiff."""
        print(json.dumps([first, str(script), *map(str, arguments)]), file=self._server.stdin, flush=True)
        return Ending(*json.loads(self._server.stdout.readline()))

    def close(self):
        self._server.communicate()


def planting(name):
    """Code that plants a fault of the catalogue in the models that a script tests, and not in its plain reference."""
    return f"""
import contextlib, functools, types, faults
from transformers.models.auto.auto_factory import _BaseAutoModelClass as Auto
fault, load = faults.CATALOGUE[{name!r}], Auto.from_pretrained.__func__

def faulty(auto, *arguments, **options):
    model = load(auto, *arguments, **options)
    if options.get("attn_implementation") != "eager" or fault.shared:
        fault(engine := types.SimpleNamespace(model=model, _call=contextlib.nullcontext))
        method = "generate" if "generate(" in SCRIPT else "forward"

        @functools.wraps(getattr(model, method))
        def patched(*arguments, **options):
            with engine._call():
                return getattr(type(model), method)(model, *arguments, **options)

        setattr(model, method, patched)
    return model

Auto.from_pretrained = classmethod(faulty)
"""


def _run(first, *argv):
    exec(first, {"SCRIPT": Path(argv[0]).read_text()})
    sys.modules.update(dict.fromkeys(["inferdiff", *(name for name in sys.modules if name.startswith("inferdiff."))]))
    sys.argv = list(argv)
    try:
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except Exception:
            sys.excepthook(*sys.exc_info())
            return 1
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0


def _warm_up():
    """Makes the imports that transformers puts off until a model is saved, loaded and run."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model("llama", vocab_size=8, hidden_size=64, num_hidden_layers=1)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[3]]), max_new_tokens=1)
    gc.freeze()


def _serve():
    _warm_up()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+", errors="replace") as output:
            if not (child := os.fork()):
                code = 70
                try:
                    os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
                    tempfile.tempdir = scratch
                    code = _run(*json.loads(line))
                except BaseException:
                    sys.__excepthook__(*sys.exc_info())
                finally:
                    sys.stdout.flush(), sys.stderr.flush()
                    os._exit(code)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            print(json.dumps([code, output.read()]), flush=True)


if __name__ == "__main__":
    _serve()
