"""A finding's script and the files beside it, the command that runs it, and the script that replays a finding."""

from __future__ import annotations

import functools
import json
import os
import pprint
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferdiff.core.results import FORMAT, SHOWN_BY, Result

_SCRIPT = '''\
"""Replays one finding of inferdiff. Exits 1 while the finding is there, 0 once it is gone, 2 if it cannot run."""

{why}{imports}

try:
    from inferdiff import replay

    FINDING = {finding}
except (ImportError, OSError, ValueError) as error:
    print(f"This script needs inferdiff and the finding's data: {{error}}", file=sys.stderr)
    sys.exit(2)

sys.exit(replay({arguments}))
'''
_TAKES_A_COMMAND = "# It starts the finding's own launch command, or else the one that you give as its arguments.\n\n"
_READING = 'json.loads(Path(__file__).with_suffix(".json").read_text())'
_MOST_LINES_OF_A_FINDING = 25
_REPLAYED = (
    *("profile", "seed", "goldens", "python", "timeout"),
    *("server_args", "lora", "temperature", "trust_remote_code"),
    *("command", "against", "accepted_flags", "served_model", "folder", "budget", "windows", "texts"),
)
"""The facts of a run that a replay needs."""

PYTHON = "python"
"""In a finding's details: the interpreter that its script runs under."""
FILES = "script_files"
"""In a finding's details: the files and folders that its script reads, relative to the script's own folder."""
MODELS = "models"
"""The folder beside the scripts that holds their tiny models."""


@dataclass(frozen=True)
class TinyModel:
    """A tiny model that a script loads. All scripts of a run share one copy of it."""

    name: str
    folder: str
    """Where the run has built it."""

    @property
    def place(self) -> str:
        """Its folder, relative to that of the scripts."""
        return f"{MODELS}/{_as_a_file_name(self.name)}"


@dataclass(frozen=True)
class Reproducer:
    """All that is written for one finding."""

    script: str
    data_files: dict[str, str] = field(default_factory=dict)
    """The text of each JSON file that the script reads, by the file's name."""
    tiny_model: TinyModel | None = None
    python: str | None = None
    """The engine's interpreter, if the script needs another than inferdiff's."""
    is_a_replay: bool = False
    bug_report: str | None = None

    @property
    def files(self) -> list[str]:
        """What the script reads beside itself."""
        return [*self.data_files, self.tiny_model.place] if self.tiny_model else list(self.data_files)


def script_name(result: Result) -> str:
    parts = [result.check, Path(result.model).name, result.device, result.dtype]
    if "command" in result.run:  # its device is only the reference's
        del parts[2]
    return "-".join(map(_as_a_file_name, parts))


def _as_a_file_name(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:60]


def files_of(result: Result) -> list[str]:
    """What a stored finding says that its script reads. It may come from anyone, so it is not a list of safe paths."""
    names = result.details.get(FILES)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def command(result: Result, folder: Path = Path()) -> str:
    """The shell command that runs a finding's script. ``folder`` is the one that holds the results."""
    return command_for(result.details.get(PYTHON), os.path.normpath(folder / (result.repro or "")))


def command_for(python: str | None, script: str) -> str:
    """Without an interpreter of its own, a script gets the one that runs inferdiff. A bare ``python`` may lack both."""
    return shlex.join([python or sys.executable, f"./{script}" if script.startswith("-") else script])


def to_replay(result: Result) -> dict[str, Any]:
    """What ``inferdiff.replay`` needs of a finding."""
    finding: dict[str, Any] = {"format": FORMAT}
    for name in ("suite", "check", "model", "engine", "device", "dtype", "input"):
        finding[name] = getattr(result, name)
    for role, model in (("model", result.model), ("reference", result.reference)):
        if model is not None:
            finding[role] = os.path.abspath(model) if os.path.exists(model) else model  # noqa: PTH100, PTH110 (any text)
    finding["run"] = {name: result.run[name] for name in _REPLAYED if name in result.run}
    if "command" in result.run:
        finding["details"] = {name: result.details[name] for name in (SHOWN_BY, "signs") if name in result.details}
    return finding


def replaying(result: Result, why: str = "", stem: str | None = None) -> Reproducer:
    """A script that has inferdiff run the finding again. ``why`` says why the finding has no standalone one.

    Given the ``stem`` of the script's name, a long input goes to a file beside it.
    """
    comment = ""
    if why:
        lines = textwrap.wrap(f"This script needs inferdiff, because {ascii(why)[1:-1]}.", 100)
        comment = "".join(f"# {line}\n" for line in lines) + "\n"
    arguments = "FINDING"
    if "command" in result.run:
        comment += _TAKES_A_COMMAND
        arguments += ", sys.argv[1:]"
    script_with = functools.partial(_SCRIPT.format, why=comment, arguments=arguments)
    finding = pprint.pformat(to_replay(result), width=100, compact=True, sort_dicts=False)
    finding = textwrap.indent(finding, " " * len("    FINDING = ")).lstrip()
    if stem is None or finding.count("\n") < _MOST_LINES_OF_A_FINDING:
        return Reproducer(script_with(imports="import sys", finding=finding), is_a_replay=True)
    script = script_with(imports="import json\nimport sys\nfrom pathlib import Path", finding=_READING)
    return Reproducer(script, {f"{stem}.json": f"{json.dumps(to_replay(result))}\n"}, is_a_replay=True)
