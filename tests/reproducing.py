"""Write a finding's script, and run it where inferdiff cannot be imported."""

import atexit
import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from forking import Forks
from inferdiff.diagnose import reproduce
from inferdiff.report.folder import write_reproducer
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary

SHORT = 60
"""The lines that nine scripts in ten keep to. A test whose script is one of the rest says so with ``most_lines``."""
_WITHOUT_INFERDIFF = """
import sys
sys.modules.update(dict.fromkeys(["inferdiff", *(name for name in sys.modules if name.startswith("inferdiff."))]))
"""


@functools.cache
def forks():
    atexit.register((started := Forks()).close)
    return started


def script_of(result, folder, most_lines=SHORT):
    """Writes the finding's files as a run does. Its script must be standalone, short and tidy."""
    assert result.is_finding, result.reason
    write_reproducer(result, folder, reproduce.reproducer)
    script = folder / result.repro
    require_readable(script, most_lines)
    report = (folder / result.bug_report).read_text()
    for file in (script, *script.parent.glob(f"{script.stem}.*json")):
        assert file.read_text() in report
    return script


def require_readable(script, most_lines=SHORT):
    """The lines that name a model's path or a shell command are as long as they need to be."""
    text = script.read_text()
    assert "This script needs inferdiff" not in text, text
    assert len(text.splitlines()) <= most_lines, text
    assert all(len(line) <= 120 or line.startswith(("MODEL = ", "# ")) for line in text.splitlines()), text
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F,E7,E9,W", script]
    linted = subprocess.run(lint, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def command_of(result, folder, most_lines=SHORT):
    """Writes the finding's files, and returns the command for its script as the terminal prints it."""
    script_of(result, folder, most_lines)
    return command_in(format_summary(Summary([result]), folder, folder / "index.html"))


def replay_command_of(result, folder):
    """The same for a finding whose script has inferdiff replay it, by design and not because of an error."""
    assert result.is_finding, result.reason
    write_reproducer(result, folder, reproduce.reproducer)
    text = (folder / result.repro).read_text()
    assert "This script needs inferdiff" in text, text
    assert not re.search(r"failed[\s#]+\(", text), text
    return command_in(format_summary(Summary([result]), folder, folder / "index.html"))


def command_in(printed):
    [command] = re.findall("Reproduce: (.*)", printed)
    return command


def shell_exits(code, command, *arguments, first="", has_inferdiff=False):
    """Asserts how a printed command ends in the shell, and returns its output. ``first`` runs as Python starts."""
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(first if has_inferdiff else first + _WITHOUT_INFERDIFF)
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))}
        line = f"{command} {shlex.join(map(str, arguments))}"
        run = subprocess.run(line, shell=True, env=variables, capture_output=True, text=True, errors="replace")
    assert run.returncode == code, run.stdout + run.stderr
    return run.stdout + run.stderr


def replay_exits(code, command):
    """Asserts how a printed command ends that names this interpreter. It runs in this process, which is quicker."""
    python, script = shlex.split(command)
    assert python == sys.executable
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(script, run_name="__main__")
    assert ended.value.code == code


def exits(code, script, *arguments, first="", python=None):
    """Asserts how a script ends, and returns what it prints. Without a ``python``, it runs in a quick fork."""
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
