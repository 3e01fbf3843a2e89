"""Every engine that a run can name: those that come with inferdiff, and those that other packages add."""

from __future__ import annotations

import contextlib
import difflib
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.engines.mixins import (
    HasPinnedBuilds,
    OpensBaselines,
    OwnsFormat,
    Quantizes,
    Replays,
    RunsOriginals,
    TakesCommands,
)
from inferdiff.engines.plugin import EnginePlugin
from inferdiff.engines.third_party.plugin import ThirdParty
from inferdiff.models.kinds import Name
from inferdiff.models.quantized.methods import PACKED
from inferdiff.models.schemes import Scheme, split_name
from inferdiff.worker.client import Worker

_BUILT_IN = """
transformers.plugin:Transformers
ctranslate2.plugin:CTranslate2
llamacpp.plugin:LlamaCpp
packed.plugin:GptqModel
packed.plugin:AutoGptq
exllama.plugin:Exllama
quantized.plugin:Quantized
onnx.plugin:Onnx
ctransformers.plugin:CTransformers
server.plugin:Server
recorded.plugin:Recorded
vllm.plugin:Vllm
ollama.plugin:Ollama
"""
"""One line for each engine: the module and the class of its plug-in."""

_PLUGINS: list[EnginePlugin] = [pkgutil.resolve_name(f"{__package__}.{line}")() for line in _BUILT_IN.split()]
BUILT_IN = {plugin.name: plugin for plugin in _PLUGINS}
DEFAULT = cast(RunsOriginals, _PLUGINS[0])
"""Runs every model that no other plug-in owns."""
BASELINES = next(plugin for plugin in _PLUGINS if isinstance(plugin, OpensBaselines))
"""Opens the server or the file of scores that a run names in place of a model."""
PINNED = {plugin.name: plugin for plugin in _PLUGINS if isinstance(plugin, HasPinnedBuilds)}
RECIPES = {name: recipe for plugin in PINNED.values() for name, recipe in plugin.recipes.items()}
LAUNCHES = cast(TakesCommands, pkgutil.resolve_name(f"{__package__}.server.typed:TypedCommand")())
"""Runs the server of a launch command, whichever program that starts."""
REPLAYS = cast(Replays, pkgutil.resolve_name(f"{__package__}.recorded.replay:ReplayedServer")())
"""Stands in for a server that has been recorded, under the name of that engine."""
_ADDED: dict[str, EnginePlugin] = {}
CATALOG: Mapping[str, EnginePlugin] = ChainMap(_ADDED, BUILT_IN)
"""All engines by name. Another package's engine is here once ``require`` has found it."""


def canonical(engine: str) -> str:
    """The name of an engine, given that or an alias in any case."""
    for plugin in _PLUGINS:
        if engine.lower() in plugin.aliases:
            return plugin.name
    return engine.lower()


def kernel_builds(engine: str) -> dict[str, str]:
    """The kernels of an engine that only a pinned build may have, each with the name of that build."""
    return PINNED[engine].kernel_builds if engine in PINNED else {}


def owner_of(model: str) -> OwnsFormat:
    """The engine that a model's files are for, or that makes its quantization."""
    base, scheme = split_name(model)
    name = Name(base)
    owners = (plugin for plugin in (REPLAYS, *_PLUGINS) if isinstance(plugin, OwnsFormat) and plugin.owns(name))
    owner = next(owners, DEFAULT)
    if owner is DEFAULT and name.start is not None:
        raise UsageError(name.why_no_model())
    if scheme and owner is not DEFAULT:
        raise UsageError(f"Only an unquantized transformers model can be quantized, which {base} is not.")
    return maker_of(scheme) if scheme else owner


def maker_of(scheme: Scheme) -> Quantizes:
    quantizers = [plugin for plugin in _PLUGINS if isinstance(plugin, Quantizes)]
    makers = {method: plugin for plugin in quantizers for method in plugin.quantizes}
    if scheme.method not in makers:
        known = ", ".join(f"{method}4" if method in PACKED else method for method in makers)
        raise UsageError(f"{scheme.name!r} is no quantization that inferdiff makes. Use one of {known}.")
    return makers[scheme.method]


def require(engines: Iterable[str], python: str | None = None) -> None:
    """Raise ``UsageError`` unless each engine is built in, or has a sound adapter installed for that interpreter."""
    for name in engines:
        if name in BUILT_IN:
            continue
        with _installed_adapters(python, f"The engine {name} cannot be used") as adapters:
            if name not in adapters.info:
                known = [*BUILT_IN, *sorted(adapters.info.keys() - BUILT_IN.keys())]
                raise UsageError(_no_such_engine(name, known, python))
            _ADDED[name] = ThirdParty(name, adapters.declared(name))


def installed() -> dict[str, list[str]]:
    """The names of other packages' engines, each with the packages that claim it."""
    with _installed_adapters(None, "Other packages' engines cannot be listed") as adapters:
        return dict(adapters.info)


@contextlib.contextmanager
def _installed_adapters(python: str | None, failure: str) -> Iterator[Any]:
    """Looks in a worker, since importing an engine can take a process down, and it may be installed only there."""
    worker = Worker(python or sys.executable, Options.timeout)
    try:
        yield worker.build("inferdiff.engines.third_party.discovery:Installed")
    except NotRun as reason:
        raise UsageError(f"{failure}: {reason}") from reason
    except Crash as crash:
        last_line = crash.details.get("stderr", "").strip().rpartition("\n")[2]
        cause = last_line if last_line and crash.kind == "crash:exit" else crash.kind.removeprefix("crash:")
        raise UsageError(f"{failure}: importing its adapter ended the process ({cause}).") from crash
    finally:
        worker.close()


def _no_such_engine(name: str, known: list[str], python: str | None) -> str:
    similar = difflib.get_close_matches(name, known, n=1)
    suggestion = f" Did you mean {similar[0]}?" if similar else ""
    return (
        f"There is no engine {name!r}.{suggestion} The engines are {', '.join(known)}. "
        f"Another needs its adapter installed for {python or sys.executable}."
    )
