"""The parts of the nightly job: one pytest run for each engine, since an interpreter applies to a whole run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.engines.plugin import EnginePlugin
from inferdiff.engines.registry import CATALOG, PINNED, RECIPES, kernel_builds, owner_of


@dataclass(frozen=True)
class Part:
    engine: str
    models: Sequence[str]
    device: str
    dtypes: Sequence[str] = ()
    checks: Sequence[str] = ()
    python: str | None = None
    worker: str | None = None
    """A pinned environment that is the interpreter of this part."""

    @property
    def name(self) -> str:
        return self.worker or self.engine

    @property
    def workers(self) -> list[str]:
        """The builds to set up first: its own, and those of the engines that make its quantized models."""
        makers = [owner for owner in dict.fromkeys(map(owner_of, self.models)) if owner.name != self.engine]
        missing = [maker.name for maker in makers if _wants_its_build(maker)]
        own = [self.name] if self.worker or _wants_its_build(CATALOG[self.engine]) else []
        return missing + ([] if self.python else own)

    @property
    def _kernel_builds(self) -> dict[str, str]:
        builds = kernel_builds(self.engine) if not self.python and self.device != "cpu" else {}
        return {f"[{kernel}]": build for kernel, build in builds.items()}

    def purposes(self, main_checks: Sequence[str]) -> list[str]:
        """The checks that the part is there for. If they are selected and none runs, it does not test its engine."""
        return [*(name.partition("/")[2] for name in main_checks), *self._kernel_builds]

    def for_a_pinned_kernel(self, results: Sequence[Result]) -> Part | None:
        """The checks of a kernel that the installed engine left, in the build that is pinned for that kernel."""
        if self.worker:
            return None
        for kernel, build in self._kernel_builds.items():
            not_run = [result for result in results if kernel in result.check and result.verdict == "not-run"]
            if not_run:
                return replace(self.narrowed_to(not_run), worker=build)
        return None

    def narrowed_to(self, results: Sequence[Result]) -> Part:
        """This part with only the models, dtypes and checks of these results, in every combination."""

        def within(wanted: Iterable[str], possible: Sequence[str], otherwise: Sequence[str]) -> Sequence[str]:
            names = list(dict.fromkeys(wanted))
            return names if set(names) <= set(possible) else otherwise

        return replace(
            self,
            models=within((result.model for result in results), self.models, self.models),
            dtypes=within((result.dtype for result in results), _dtypes(self.models[0], self.engine), self.dtypes),
            checks=list(dict.fromkeys(result.name for result in results)),
        )


def plan_parts(options: Options) -> list[Part]:
    """Tonight's parts. ``--model`` and ``--dtype`` leave out what they do not name; ``--engine`` picks engines."""
    assert options.device is not None
    if unknown := [engine for engine in options.engines if engine not in CATALOG]:
        raise UsageError(f"{unknown[0]!r} is no engine. Use {', '.join(CATALOG)}.")
    parts = []
    for engine, names in _models_by_engine(options).items():
        possible = {name: _dtypes(name, engine) for name in names}
        dtypes = [dtype for dtype in options.dtypes if any(dtype in offered for offered in possible.values())]
        models = [name for name in names if not options.dtypes or set(dtypes) & set(possible[name])]
        if models:
            parts += _on_its_builds(Part(engine, models, options.device, dtypes, options.checks, options.python))
    if not parts:
        raise UsageError(f"None of these models runs as {' or '.join(options.dtypes)}.")
    if options.python and len(parts) > 1:
        raise UsageError("--python is the interpreter of one engine. Name that one with --engine.")
    return parts


def _on_its_builds(part: Part) -> list[Part]:
    """The part itself or, where its engine is not installed, one part for each pinned build that stands in."""
    plugin = PINNED.get(part.engine)
    if part.python or plugin is None or plugin.is_installed():
        return [part]
    return [replace(part, device=device, worker=worker) for device, worker in plugin.stand_ins(part.device)]


def _wants_its_build(plugin: EnginePlugin) -> bool:
    return plugin.name in RECIPES and not plugin.is_installed()


def _models_by_engine(options: Options) -> dict[str, list[str]]:
    usual: dict[str, list[str]] = {}
    for model in options.models:
        usual.setdefault(owner_of(model).name, []).append(model)
    for engine, plugin in sorted(PINNED.items()):
        if plugin.nightly_models:
            usual.setdefault(engine, []).extend(model for model in plugin.nightly_models if model in options.models)
    if not options.engines:
        return usual
    fitting = {
        engine: [model for model in options.models if CATALOG[engine].takes(owner_of(model))]
        for engine in options.engines
    }
    if idle := [engine for engine, models in fitting.items() if not models]:
        raise UsageError(f"None of these models is for --engine {idle[0]}.")
    if not options.names_models:
        return {engine: usual.get(engine) or models for engine, models in fitting.items()}
    if left := [model for model in options.models if not any(model in models for models in fitting.values())]:
        raise UsageError(f"{left[0]} is a model for --engine {owner_of(left[0]).name}.")
    return fitting


def _dtypes(model: str, engine: str) -> Sequence[str]:
    """The dtypes that ``--dtype`` can choose. There are none for a model that runs as it is stored."""
    return () if CATALOG[engine].runs_as_stored(model) else CATALOG[engine].dtypes
