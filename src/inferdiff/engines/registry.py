"""Every engine that a run can name: those that come with inferdiff, and those that other packages add."""

from __future__ import annotations

import contextlib
import difflib
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.core.options import Options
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
"""One line for each engine. The first runs every name that no other owns."""

BUILT_IN: dict[str, EnginePlugin] = {
    plugin.name: plugin for plugin in (pkgutil.resolve_name(f"{__package__}.{line}")() for line in _BUILT_IN.split())
}
DEFAULT = next(iter(BUILT_IN.values()))
RECIPES = {name: recipe for plugin in BUILT_IN.values() for name, recipe in plugin.recipes.items()}
_ADDED: dict[str, EnginePlugin] = {}
CATALOG: Mapping[str, EnginePlugin] = ChainMap(_ADDED, BUILT_IN)
"""Another package's engine is here once ``require`` has found it."""


def canonical(engine: str) -> str:
    return next((name for name, plugin in BUILT_IN.items() if engine.lower() in plugin.aliases), engine.lower())


def owner_of(model: str) -> EnginePlugin:
    """The engine that a model's files are for, or that makes its quantization."""
    base, scheme = split_name(model)
    name = Name(base)
    owner = next((plugin for plugin in BUILT_IN.values() if plugin.owns(name)), DEFAULT)
    if owner is DEFAULT and name.start is not None:
        raise UsageError(name.why_no_model())
    if scheme and owner is not DEFAULT:
        raise UsageError(f"Only an unquantized transformers model can be quantized, which {base} is not.")
    return maker_of(scheme) if scheme else owner


def maker_of(scheme: Scheme) -> EnginePlugin:
    makers = {method: plugin for plugin in BUILT_IN.values() for method in plugin.quantizes}
    if scheme.method not in makers:
        known = ", ".join(f"{each}4" if each in PACKED else each for each in makers)
        raise UsageError(f"{scheme.name!r} is no quantization that inferdiff makes. Use one of {known}.")
    return makers[scheme.method]


def require(engines: Iterable[str], python: str | None = None) -> None:
    """Raise ``UsageError`` unless each engine is built in, or has a sound adapter installed for that interpreter."""
    for name in (each for each in engines if each not in BUILT_IN):
        with _asking(python, f"The engine {name} cannot be used") as found:
            if name not in found.info:
                raise UsageError(_unknown(name, [*BUILT_IN, *sorted(found.info.keys() - BUILT_IN.keys())], python))
            _ADDED[name] = ThirdParty(name, found.declared(name))


def installed() -> dict[str, list[str]]:
    """The packages that claim each name."""
    with _asking(None, "Other packages' engines cannot be listed") as found:
        return dict(found.info)


@contextlib.contextmanager
def _asking(python: str | None, failure: str) -> Iterator[Any]:
    """In a worker, since importing an engine can take a process down, and it may be installed only there."""
    worker = Worker(python or sys.executable, Options.timeout)
    try:
        yield worker.build("inferdiff.engines.third_party.discovery:Installed")
    except NotRun as reason:
        raise UsageError(f"{failure}: {reason}") from reason
    except Crash as crash:
        said = crash.details.get("stderr", "").strip().rpartition("\n")[2]
        cause = said if said and crash.kind == "crash:exit" else crash.kind.removeprefix("crash:")
        raise UsageError(f"{failure}: importing its adapter ended the process ({cause}).") from crash
    finally:
        worker.close()


def _unknown(name: str, known: list[str], python: str | None) -> str:
    close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
    return (
        f"There is no engine {name!r}.{close} The engines are {', '.join(known)}. "
        f"Another needs its adapter installed for {python or sys.executable}."
    )
