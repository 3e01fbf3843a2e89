"""pytest's arguments for a run of the suites that is apart from any pytest configuration around it."""

from __future__ import annotations

import os

_LEFT_OUT = ("terminal", "cacheprovider", "faulthandler", "logging", "unraisableexception", "tmpdir")


def without_configuration(suites: str) -> list[str]:
    return ["-c", os.devnull, f"--rootdir={suites}", f"--confcutdir={suites}", "--import-mode=importlib"]


def isolated(suites: str) -> list[str]:
    """The arguments of ``without_configuration``, and those that leave out other plugins and all output."""
    arguments = [*without_configuration(suites), "--capture=no", "--assert=plain", "--disable-plugin-autoload"]
    arguments += ["-W", "ignore"]
    return [*arguments, *(part for plugin in _LEFT_OUT for part in ("-p", f"no:{plugin}"))]
