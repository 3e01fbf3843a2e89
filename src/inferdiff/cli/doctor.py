"""``inferdiff doctor``: what can run on this machine, found by trying it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from inferdiff.cli.host import write_description
from inferdiff.core.errors import Finding, NotRun, UsageError, first_line
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.scratch import Scratch
from inferdiff.core.trace import Greedy
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsLocally
from inferdiff.engines.registry import BUILT_IN
from inferdiff.engines.transformers.plugin import INSTALL_OUTLINES
from inferdiff.settings.flags import engine_name
from inferdiff.worker import environments

_PROMPT = tuple(range(8, 24))


def examine(only_device: str | None, json_file: Path | None) -> int:
    """Print what runs on each device, or only describe the host in ``json_file``. A named device must be there."""
    for package in ("torch", "transformers"):
        try:
            importlib.import_module(package)
        except Exception as error:
            raise UsageError(f"Cannot import {package} ({first_line(error)}). Run: pip install {package}") from error
    from inferdiff.environment import environment, missing_device
    from inferdiff.models.files import resolve
    from inferdiff.models.logs import quiet
    from inferdiff.models.memory import free_bytes, needed_bytes

    if json_file:
        write_description(json_file)
    if only_device and (reason := missing_device(only_device)):
        raise UsageError(f"{reason}. Pass --device cpu to use the CPU.")
    if json_file:
        return 0
    for name, value in environment().items():
        print(f"{name:14}{value}")
    print()
    engines = [engine for engine in list(BUILT_IN)[1:] if _try_engine(engine)]
    for name, packages in sorted(registry.installed().items()):
        if _try_adapter(name, packages):
            engines.append(name)
    if "outlines" not in environment():
        print(f"{'outlines':14}Outlines is missing: {INSTALL_OUTLINES}")
    with quiet(), Scratch() as scratch:
        folder = resolve("tiny:llama", scratch).folder
        for device in [only_device] if only_device else ["cpu", "cuda"]:
            if reason := missing_device(device):
                print(f"\n{device}: {reason}. With an NVIDIA GPU, install its driver and a CUDA build of torch.")
                continue
            free = free_bytes(device)
            fits = (f"{free / needed_bytes(10**9, dtype):.1f}B parameters in {dtype}" for dtype in DTYPES[::2])
            print(f"\n{device}: {free / 1e9:.1f} GB free, enough for about {' or '.join(fits)}")
            _try_kernels(folder, device)
            for engine in engines:
                _try_builds(engine, device)
    return 0


def _try_engine(engine: str) -> bool:
    """Print an engine's release, or how to get it. Returns whether it runs models on this machine."""
    plugin = BUILT_IN[engine]
    if not isinstance(plugin, RunsLocally):
        print(f"{engine:14}{plugin.install}")
        return False
    host = plugin.host(None, Options.timeout)
    try:
        elsewhere = "" if host.worker.python == sys.executable else f" in the worker {host.worker.python}"
        print(f"{engine:14}{host.version(plugin.module)}{elsewhere}")
        return "weights" in plugin.offers
    except (NotRun, Finding) as reason:
        print(f"{engine:14}{reason}")
        return False
    finally:
        host.worker.close()


def _try_adapter(name: str, packages: list[str]) -> bool:
    """Print the release of another package's adapter, or why it cannot be used. Returns whether it can."""
    if engine_name(name) in BUILT_IN:
        owners = " and ".join(packages)
        print(f"{name:13} The adapter of the package {owners} is ignored: an engine of inferdiff has its name.")
        return False
    try:
        registry.require([name])
    except UsageError as error:
        print(f"{name:13} {error}")
        return False
    plugin = registry.CATALOG[name]
    print(f"{name:13} {plugin.release(plugin.host(None, Options.timeout), Options())} from the package {packages[0]}")
    return True


def _try_builds(engine: str, device: str) -> None:
    """Try the build that a run would take and, on a GPU, the one that is pinned for a kernel."""
    _try_model(engine, engine, device, None)
    if device == "cpu":
        return
    for name in registry.kernel_builds(engine).values():
        recipe = registry.RECIPES[name]
        if python := environments.existing(name, recipe):
            _try_model(name, engine, device, str(python))
        else:
            print(f"  {name}: {environments.obstacle(recipe) or f'not set up. Run: inferdiff worker {name}'}")


def _try_model(label: str, engine: str, device: str, python: str | None) -> None:
    """Load a tiny model as a run would, and generate from it: some libraries are first needed then."""
    from inferdiff.core.target import Target
    from inferdiff.runner.loader import Loader
    from inferdiff.runner.plan import plan

    model = registry.CATALOG[engine].sample
    options = Options(models=[model], engines=[engine], device=device, python=python)
    loader = Loader(options)
    try:
        [pairing] = plan(options)
        subject = loader.load(Target(model, engine, device, pairing.dtypes[0]), pairing, {}, runs_weights=True)

        def outcomes(kernel: str | None, dtypes: Iterable[str]) -> str:
            settings = Greedy(2, attention=kernel)
            return _outcomes(dtypes, lambda dtype: subject.in_dtype(dtype).recorder.generate([_PROMPT], settings))

        print(f"  {label}: {outcomes(None, pairing.dtypes)}", flush=True)
        for kernel in pairing.plugin.kernels:
            print(f"    {kernel:10}{outcomes(kernel, [dtype for dtype in pairing.dtypes if dtype in DTYPES])}")
    except (NotRun, UsageError) as reason:
        print(f"  {label}: {reason}")
    finally:
        loader.close()


def _outcomes(dtypes: Iterable[str], attempt: Callable[[str], object]) -> str:
    """What becomes of the attempt in each dtype, as in "runs (float32, bfloat16)"."""
    outcomes: dict[str, list[str]] = {}
    for dtype in dtypes:
        try:
            attempt(dtype)
            outcomes.setdefault("runs", []).append(dtype)
        except (NotRun, Finding, UsageError) as reason:
            outcomes.setdefault(str(reason), []).append(dtype)
    return "; ".join(f"{what} ({', '.join(names)})" for what, names in outcomes.items())


def _try_kernels(folder: Path, device: str) -> None:
    from inferdiff.engines.transformers.engine import TransformersEngine

    engines = {dtype: TransformersEngine(folder, device, dtype) for dtype in DTYPES}

    def outcomes(kernel: str) -> str:
        return _outcomes(DTYPES, lambda dtype: engines[dtype].prefill(_PROMPT, 1, kernel))

    for kernel in registry.DEFAULT.kernels:
        if kernel == "flex":
            print(f"  {kernel:12}not tried: it is compiled on first use, which needs a C++ compiler or Triton")
            continue
        print(f"  {kernel:11} {outcomes(kernel)}")
