"""Runs a module in an interpreter that lacks what `scripts/setup server` leaves out.

    python without_torch.py MODULE ARGUMENT...

It prints each attempt to import torch or transformers: code that gets over the failure is slow wherever it works.
"""

import runpy
import subprocess
import sys
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path

ATTEMPT = "tried to import"


def without_torch(module, *arguments, cwd):
    """The ended process. Its ``stdout`` has both streams."""
    command = [sys.executable, "-P", __file__, module, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _left_out():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    return {name.replace("-", "_") for name in settings["tool"]["inferdiff-setup"]["not-for-servers"]}


class _Finder(PathFinder):
    hidden = _left_out()

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in cls.hidden else super().find_spec(name, path, target)


def _print_attempt(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in ("torch", "transformers"):
        print(ATTEMPT, arguments[0], file=sys.__stderr__)


if __name__ == "__main__":
    sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
    sys.addaudithook(_print_attempt)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
