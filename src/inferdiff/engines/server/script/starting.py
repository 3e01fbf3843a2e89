"""What a script must know to start the user's server without inferdiff."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from inferdiff.core.errors import Finding
from inferdiff.core.launch import Launch
from inferdiff.core.secrets import names_a_secret
from inferdiff.engines.server.launcher import Launcher

_ANY_PORT = 65535
"""Stands for the port in inferdiff's own settings, until the script has found a free one."""


def plainest_first(finding: Finding) -> list[Finding]:
    """The finding under each command that has shown it. The one with the fewest settings comes first."""
    shown = [other for other in (finding, *finding.under_other_commands) if other.launch]
    return sorted(shown, key=lambda other: len(other.launch.settings if other.launch else ()))


def start_of(launcher: Launcher, launch: Launch) -> dict[str, Any]:
    """The data of the template ``start``. A flag or variable that holds a key is left out."""
    program = launcher.program
    loopback = Launch((), tuple(program.settings(program.on_loopback(_ANY_PORT))))
    public = launch.keeping(setting for setting in launch.settings if not names_a_secret(setting.name))
    variable_count = len(public.variables)
    return {
        "line": str(launcher.as_run(public)),
        "variables": dict(word.split("=", 1) for word in public.shown[:variable_count]),
        "prefixes": program.variable_prefixes,
        "arguments": public.shown[variable_count:],
        "loopback_variables": {name: _with_a_placeholder(value) for name, value in loopback.variables.items()},
        "loopback_arguments": [_with_a_placeholder(word) for word in loopback.arguments],
        "folder": str(Path.cwd()),
        "seconds": round(launcher.patience),
    }


def _with_a_placeholder(word: str) -> str:
    return word.replace(str(_ANY_PORT), "PORT")
