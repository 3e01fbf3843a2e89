"""A script that replays one finding."""

from __future__ import annotations

import pprint
import re
from pathlib import Path
from typing import Any

from inferdiff.report.results import FORMAT, Result

_SCRIPT = '''\
"""Replays one finding of inferdiff. Exits 1 while the finding is there, 0 once it is gone, 2 if it cannot run."""

from inferdiff import replay

FINDING = {finding}

raise SystemExit(replay(FINDING))
'''


def script_name(result: Result) -> str:
    parts = (result.check, Path(result.model).name, result.device, result.dtype)
    return "-".join(re.sub(r"\W+", "_", part, flags=re.ASCII).strip("_")[:60] for part in parts)


def script(result: Result) -> str:
    finding: dict[str, Any] = {"format": FORMAT}
    finding |= {
        name: getattr(result, name) for name in ("suite", "check", "model", "engine", "device", "dtype", "input")
    }
    if Path(result.model).is_dir():
        finding["model"] = str(Path(result.model).resolve())
    finding["run"] = {name: result.run[name] for name in ("profile", "seed", "goldens") if name in result.run}
    return _SCRIPT.format(finding=pprint.pformat(finding, width=100, compact=True, sort_dicts=False))
