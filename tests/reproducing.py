"""Write a finding's script, and run it where inferdiff cannot be imported."""

import atexit
import functools
import subprocess
from pathlib import Path

from forking import Forks
from inferdiff.diagnose import reproduce


@functools.cache
def forks():
    atexit.register((started := Forks()).close)
    return started


def script_of(result, folder):
    assert result.is_finding, result.reason
    script, report = reproduce.texts(result)
    assert "inferdiff import" not in script, script
    assert script in report
    (file := folder / "script.py").write_text(script)
    return file


def exits(code, script, *arguments, first="", python=None):
    """Asserts how a script ends, and returns what it prints. Without a ``python`` of its own it runs in a fork."""
    if python:
        run = subprocess.run([python, script, *arguments], capture_output=True, text=True)
        ended, output = run.returncode, run.stdout + run.stderr
    else:
        ended, output = forks().run(script, *arguments, first=first)
    assert ended == code, output
    return output


def planting(fault):
    """Code that plants a fault of the catalogue in the models that a script tests, and not in its plain reference."""
    return f"""
import contextlib, functools, pathlib, sys, types, transformers

# The faults in transformers, without the rest of the catalogue, which takes seconds to import.
sys.modules["faults"] = package = types.ModuleType("faults")
package.__path__ = [{str(Path(__file__).with_name("faults"))!r}]
fault = getattr(__import__("faults.{fault.kind}", fromlist=["_"]), {fault.name!r})
method = "generate" if "generate(" in pathlib.Path(sys.argv[0]).read_text() else "forward"

def faulty(load, *arguments, **options):
    model = load(*arguments, **options)
    if options.get("attn_implementation") != "eager" or fault.shared:
        fault(engine := types.SimpleNamespace(model=model, _call=contextlib.nullcontext))

        @functools.wraps(getattr(type(model), method))
        def patched(self, *arguments, **options):
            with engine._call() if self is model else contextlib.nullcontext():
                return getattr(type(model), method)(self, *arguments, **options)

        setattr(model, method, types.MethodType(patched, model))  # a copy of the model gets a method of its own
    return model

for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM):
    auto.from_pretrained = functools.partial(faulty, auto.from_pretrained)
"""
