"""On a bare machine: how soon a launch command gets a verdict, and how much of its run is spent in the server.

    python benchmarks/first_verdict.py [--launch-only] [FLAG]... -- llama-server -m FILE ...

The launch command and the README's first command each run in a fresh clone of HEAD, without a .venv and with empty
caches of pip, the hub and inferdiff. The server and its model are the user's, and are there already. The flags go to
`inferdiff check`. The exit code is 1 if a target is missed. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from beside_release import ROOT, clone_at
from inferdiff.core.results import FILE_NAME
from speed import Figure

_CACHES = ("PIP_CACHE_DIR", "HF_HOME", "HF_HUB_CACHE", "INFERDIFF_CACHE", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class Timed:
    seconds: float
    first_verdict: float | None
    """The seconds until a check had passed or failed."""


class BareMachine:
    """A fresh clone with empty caches."""

    def __init__(self, folder: Path) -> None:
        self.clone = clone_at("HEAD", folder / "clone")
        self.out = folder / "out"
        self._log = folder / "log"
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._variables |= {name: str(folder / name) for name in _CACHES}

    def run(self, *command: object) -> Timed:
        """Exit code 1 is a finding, and so no failure of the run."""
        words = [str(word) for word in command]
        first_verdict = None
        start = time.perf_counter()
        with self._log.open("w") as log:
            process = subprocess.Popen(words, env=self._variables, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            time.sleep(0.1)
            if first_verdict is None and self._has_a_verdict():
                first_verdict = time.perf_counter() - start
        seconds = time.perf_counter() - start
        last_lines = self._log.read_text()[-1500:]
        if process.returncode not in (0, 1):
            raise SystemExit(f"This failed: {shlex.join(words)}\n{last_lines}")
        print(last_lines, file=sys.stderr)
        return Timed(seconds, first_verdict)

    def _has_a_verdict(self) -> bool:
        file = self.out / FILE_NAME
        whole_lines = file.read_bytes().split(b"\n")[:-1] if file.is_file() else []
        return any(json.loads(line)["verdict"] != "not-run" for line in whole_lines)


def first_command_of_the_readme(machine: BareMachine) -> Timed:
    line = re.search(r"^scripts/inferdiff .*", (machine.clone / "README.md").read_text(), re.MULTILINE)
    assert line
    script, *arguments = shlex.split(line[0], comments=True)
    return machine.run(machine.clone / script, *arguments, "--out", machine.out)


def figures(arguments: Sequence[str], scratch: Path, *, launch_only: bool) -> Iterator[Figure]:
    """The launch command runs in the two steps of scripts/inferdiff, so that the second can be watched."""
    machine = BareMachine(scratch / "launch")
    set_up = machine.run(machine.clone / "scripts/setup", "server").seconds
    file = scratch / "seconds.json"
    watcher = machine.clone / ".venv/bin/python", ROOT / "benchmarks/in_the_server.py", file
    run = machine.run(*watcher, "check", "--out", machine.out, *arguments)
    if run.first_verdict is None:
        raise SystemExit("No check of the launch command gave a verdict.")
    spent = json.loads(file.read_text())
    behind = f"{spent['server']:.1f} s of {run.seconds:.1f} s; inferdiff itself used {spent['own_cpu']:.1f} s of CPU"
    yield Figure("Share of the run in the server", spent["server"] / run.seconds, behind, least=0.9)
    first = set_up + run.first_verdict
    yield Figure("Seconds to the first verdict of a check", first, f"{set_up:.1f} s of set-up")
    if launch_only:
        return
    readme = first_command_of_the_readme(BareMachine(scratch / "readme"))
    behind = f"{readme.seconds:.0f} s, with its own first verdict after {readme.first_verdict or 0:.0f} s"
    yield Figure("That time over the README's first command", first / readme.seconds, behind, most=0.25)
    whole = set_up + run.seconds
    yield Figure("Set-up and the whole run over that command", whole / readme.seconds, f"{whole:.0f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launch-only", action="store_true", help="leave out the README's command, and the ratios")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given, flags = parser.parse_known_args(words[:split])
    if not words[split + 1 :]:
        parser.error("type the server's command after --")
    with tempfile.TemporaryDirectory() as scratch:
        measured = [*figures([*flags, *words[split:]], Path(scratch), launch_only=given.launch_only)]
    print("| Figure | Measured | Target | From |\n|---|---|---|---|", *measured, sep="\n")
    return int(not all(figure.met for figure in measured))


if __name__ == "__main__":
    raise SystemExit(main())
