"""pytest's arguments for a run of the suites that is apart from any pytest configuration around it."""

from __future__ import annotations

import os

_LEFT_OUT = ("terminal", "cacheprovider", "faulthandler", "logging", "unraisableexception", "tmpdir")


def isolated(suites: str) -> list[str]:
    arguments = ["-c", os.devnull, f"--rootdir={suites}", f"--confcutdir={suites}", "--capture=no"]
    arguments += ["--import-mode=importlib", "--assert=plain", "--disable-plugin-autoload", "-W", "ignore"]
    return [*arguments, *(part for plugin in _LEFT_OUT for part in ("-p", f"no:{plugin}"))]
