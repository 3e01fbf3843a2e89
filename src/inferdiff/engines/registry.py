"""Every engine that a run can name: those that come with inferdiff, and those that other packages add."""

from __future__ import annotations

import contextlib
import difflib
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inferdiff.core.errors import Crash, NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.engines.catalog import BUILT_IN
from inferdiff.engines.spec import EngineSpec

_ADDED: dict[str, EngineSpec] = {}
CATALOG: Mapping[str, EngineSpec] = ChainMap(_ADDED, BUILT_IN)
"""Another package's engine is here once ``require`` has found it."""

_PACKAGE = "inferdiff.engines.third_party"
_CAPABILITIES = {"generate_batch": "batches", "generate_in_chunks": "chunked_prefill", "logits": "rope_switch"}


def require(engines: Iterable[str], python: str | None = None) -> None:
    """Raise ``UsageError`` unless each engine is built in, or has a sound adapter installed for that interpreter."""
    for name in (each for each in engines if each not in BUILT_IN):
        with _asking(python, f"The engine {name} cannot be used") as found:
            if name not in found.info:
                raise UsageError(_unknown(name, [*BUILT_IN, *sorted(found.info.keys() - BUILT_IN.keys())], python))
            _ADDED[name] = _spec(name, found.declared(name))


def installed() -> dict[str, list[str]]:
    """The packages that claim each name."""
    with _asking(None, "Other packages' engines cannot be listed") as found:
        return dict(found.info)


@contextlib.contextmanager
def _asking(python: str | None, failure: str) -> Iterator[Any]:
    """In a worker, since importing an engine can take a process down, and it may be installed only there."""
    from inferdiff.worker.client import Worker

    worker = Worker(python or sys.executable, Options.timeout)
    try:
        yield worker.build(f"{_PACKAGE}.discovery:Installed")
    except NotRun as reason:
        raise UsageError(f"{failure}: {reason}") from reason
    except Crash as crash:
        said = crash.details.get("stderr", "").strip().rpartition("\n")[2]
        cause = said if said and crash.kind == "crash:exit" else crash.kind.removeprefix("crash:")
        raise UsageError(f"{failure}: importing its adapter ended the process ({cause}).") from crash
    finally:
        worker.close()


def _spec(name: str, declared: Any) -> EngineSpec:
    from inferdiff.engines.third_party.engine import OWN_KERNEL

    offers = {capability for method, capability in _CAPABILITIES.items() if method in declared.methods}
    return EngineSpec(
        name,
        "",
        f"install {declared.package}",
        frozenset({"weights", "attention", *offers}),
        adapter=f"{_PACKAGE}.engine:ThirdPartyEngine",
        dtypes=declared.dtypes,
        kernels=(OWN_KERNEL,),
        third_party=True,
        version=declared.version,
    )


def _unknown(name: str, known: list[str], python: str | None) -> str:
    close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
    return (
        f"There is no engine {name!r}.{close} The engines are {', '.join(known)}. "
        f"Another needs its adapter installed for {python or sys.executable}."
    )
