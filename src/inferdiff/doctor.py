"""``inferdiff doctor``: what can run on this machine, found by trying it."""

from __future__ import annotations

import importlib
import sys
import tempfile
from pathlib import Path

from inferdiff.engines import registry
from inferdiff.engines.catalog import BUILT_IN, INSTALL_OUTLINES
from inferdiff.errors import Finding, NotRun, UsageError, first_line
from inferdiff.options import DTYPES, Options, engine_name


def examine() -> int:
    for package in ("torch", "transformers"):
        try:
            importlib.import_module(package)
        except Exception as error:
            raise UsageError(f"Cannot import {package} ({first_line(error)}). Run: pip install {package}") from error
    import transformers

    from inferdiff.harness.environment import environment, missing_device
    from inferdiff.models.files import resolve
    from inferdiff.models.memory import free_bytes, needed_bytes

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, value in environment().items():
        print(f"{name:14}{value}")
    print()
    for engine in list(BUILT_IN)[1:]:
        _try_engine(engine)
    for name, packages in sorted(registry.installed().items()):
        print(f"{name:13} {_try_adapter(name, packages)}")
    if "outlines" not in environment():
        print(f"{'outlines':14}Outlines is missing: {INSTALL_OUTLINES}")
    with tempfile.TemporaryDirectory(prefix="inferdiff-") as scratch:
        folder = resolve("tiny:llama", Path(scratch)).folder
        for device in ("cpu", "cuda"):
            if reason := missing_device(device):
                print(f"\n{device}: {reason}. With an NVIDIA GPU, install its driver and a CUDA build of torch.")
                continue
            free = free_bytes(device)
            fits = (f"{free / needed_bytes(10**9, dtype):.1f}B parameters in {dtype}" for dtype in DTYPES[::2])
            print(f"\n{device}: {free / 1e9:.1f} GB free, enough for about {' or '.join(fits)}")
            _try_kernels(folder, device)
    return 0


def _try_engine(engine: str) -> None:
    from inferdiff.harness.hosts import Host

    if engine == "server":
        print(f"{engine:14}checked by URL: inferdiff compare MODEL http://HOST:PORT")
        return
    host = Host(engine, None, Options.timeout)
    try:
        elsewhere = "" if host.worker.python == sys.executable else f" in the worker {host.worker.python}"
        print(f"{engine:14}{host.version()}{elsewhere}")
    except (NotRun, Finding) as reason:
        print(f"{engine:14}{reason}")
    finally:
        host.worker.close()


def _try_adapter(name: str, packages: list[str]) -> str:
    if engine_name(name) in BUILT_IN:
        return f"The adapter of the package {' and '.join(packages)} is ignored: an engine of inferdiff has its name."
    try:
        registry.require([name])
    except UsageError as error:
        return str(error)
    return f"{registry.CATALOG[name].version} from the package {packages[0]}"


def _try_kernels(folder: Path, device: str) -> None:
    from inferdiff.engines.transformers.engine import TransformersEngine

    engines = {dtype: TransformersEngine(folder, device, dtype) for dtype in DTYPES}
    for kernel in BUILT_IN["transformers"].kernels:
        if kernel == "flex":
            print(f"  {kernel:12}not tried: it is compiled on first use, which needs a C++ compiler or Triton")
            continue
        outcomes: dict[str, list[str]] = {}
        for dtype, engine in engines.items():
            try:
                engine.prefill(range(8, 24), 1, kernel)
                outcomes.setdefault("runs", []).append(dtype)
            except (NotRun, Finding) as reason:
                outcomes.setdefault(str(reason), []).append(dtype)
        described = (f"{what} ({', '.join(dtypes)})" for what, dtypes in outcomes.items())
        print(f"  {kernel:12}{'; '.join(described)}")
