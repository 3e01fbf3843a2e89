"""Write the releases and hardware that this interpreter sees, and exit 2 if it cannot use the device.

python scripts/describe_host.py DEVICE FILE
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from inferdiff.importing import uncollected

_SETTINGS = ("PYTEST_ADDOPTS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def main(device: str, file: str) -> int:
    with uncollected():
        from inferdiff.environment import environment, missing_device

    # Of two copies of a package, the earlier one on the path is the one that is imported.
    packages = {each.name: each.version for each in reversed([*metadata.distributions()]) if each.name}
    found: dict[str, object] = {**environment(), "executable": sys.executable}
    found["variables"] = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        found["nvidia-smi"] = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip()
    Path(file).write_text(json.dumps(found | {"packages": dict(sorted(packages.items()))}, indent=2) + "\n")
    if reason := missing_device(device):
        print(f"{reason}. --device cpu runs the acceptance on the CPU.")
        return 2
    # If this fails, it is said once. It also leaves the bytecode that every job would otherwise compile for itself.
    with uncollected():
        import inferdiff.cli.sweep.child  # noqa: F401

    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
