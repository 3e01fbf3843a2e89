"""Runs scripts as an interpreter without inferdiff would, each in a fork of one process that has imported torch."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Ending(NamedTuple):
    code: int
    output: str


class Forks:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, __file__], env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)

    def run(self, script, *arguments, first=""):
        """``first`` is code that runs before the script, to plant a fault. It alone may import inferdiff."""
        print(json.dumps([first, str(script), *map(str, arguments)]), file=self._server.stdin, flush=True)
        return Ending(*json.loads(self._server.stdout.readline()))

    def close(self):
        self._server.communicate()


def planting(name):
    """Code that plants a fault of the catalogue in the models that a script tests, and not in its plain reference."""
    return f"""
import contextlib, types, faults, transformers
fault, load = faults.CATALOGUE[{name!r}], transformers.PreTrainedModel.from_pretrained.__func__

def faulty(kind, *arguments, **options):
    model = load(kind, *arguments, **options)
    if options.get("attn_implementation") != "eager" or fault.shared:
        engine = types.SimpleNamespace(model=model, _call=contextlib.nullcontext)
        fault(engine)
        name = "generate" if "generate(" in SCRIPT else "forward"
        real = getattr(type(model), name)
        def patched(self, *arguments, **options):
            with engine._call():
                return getattr(super(own, self), name)(*arguments, **options)
        patched.__wrapped__ = real
        own = model.__class__ = type(kind.__name__, (kind,), {{name: patched, "__module__": kind.__module__}})
    return model

transformers.PreTrainedModel.from_pretrained = classmethod(faulty)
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


def _serve():
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM  # noqa: B018 (imports what every script needs)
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
