"""The parts of the nightly job: one pytest run for each engine, since an interpreter applies to a whole run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import DEFAULT_MODELS, Options
from inferdiff.core.results import Result
from inferdiff.engines.hosts import is_importable
from inferdiff.engines.registry import CATALOG
from inferdiff.models.kinds import engine_of
from inferdiff.models.schemes import split_name

PINNED = {"autogptq": ("tiny:bpe::gptq4",), "ctranslate2": ("tiny:llama", "tiny:t5")}
"""The engines that also run these models, beside each model's own."""
FLASH_WORKER, FLASH = "ctranslate2-flash", "[flash]"
LLAMA_CUDA_WORKER = "llamacpp-cuda"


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
        """What must be set up first. GPTQModel also makes auto-gptq's checkpoints."""
        missing = self.engine in ("llamacpp", "gptqmodel") and not is_importable(self.engine)
        own = [self.name] if self.worker or missing or self.engine == "autogptq" else []
        maker = ["gptqmodel"] if self.engine == "autogptq" and not is_importable("gptqmodel") else []
        return maker + ([] if self.python else own)

    @property
    def purposes(self) -> list[str]:
        """Names of checks. If such checks are selected and none runs, the part only seems to test its engine."""
        flash = self.engine == "ctranslate2" and not self.python and self.device != "cpu"
        return ["prompts_match_the_reference", *[FLASH] * flash]

    def for_flash_attention(self, results: Sequence[Result]) -> Part | None:
        """The checks of flash attention that the installed CTranslate2 left, in the last release whose wheel has it."""
        left = [each for each in results if FLASH in each.check and each.verdict == "not-run"]
        if FLASH not in self.purposes or self.worker or not left:
            return None
        return replace(self.narrowed_to(left), worker=FLASH_WORKER)

    def narrowed_to(self, results: Sequence[Result]) -> Part:
        """Pytest runs every combination of these names, so some other checks may run too."""

        def within(wanted: Iterable[str], possible: Sequence[str], otherwise: Sequence[str]) -> Sequence[str]:
            names = list(dict.fromkeys(wanted))
            return names if set(names) <= set(possible) else otherwise

        return replace(
            self,
            models=within((each.model for each in results), self.models, self.models),
            dtypes=within((each.dtype for each in results), _dtypes(self.models[0], self.engine), self.dtypes),
            checks=list(dict.fromkeys(each.name for each in results)),
        )


def plan_parts(options: Options) -> list[Part]:
    """``--model`` and ``--dtype`` leave out what they do not name; ``--engine`` chooses the engines itself."""
    assert options.device is not None
    if unknown := [engine for engine in options.engines if engine not in CATALOG]:
        raise UsageError(f"{unknown[0]!r} is no engine. Use {', '.join(CATALOG)}.")
    parts = []
    for engine, names in _models_by_engine(options).items():
        possible = {name: _dtypes(name, engine) for name in names}
        dtypes = [dtype for dtype in options.dtypes if any(dtype in each for each in possible.values())]
        if names := [name for name in names if not options.dtypes or set(dtypes) & set(possible[name])]:
            parts += _on_its_builds(Part(engine, names, options.device, dtypes, options.checks, options.python))
    if not parts:
        raise UsageError(f"None of these models runs as {' or '.join(options.dtypes)}.")
    if options.python and len(parts) > 1:
        raise UsageError("--python is the interpreter of one engine. Name that one with --engine.")
    return parts


def _on_its_builds(part: Part) -> list[Part]:
    """Where an engine is not installed, pinned builds stand in for it."""
    if part.python or part.engine not in ("llamacpp", "ctranslate2") or is_importable(part.engine):
        return [part]
    if part.engine == "ctranslate2":
        return [replace(part, worker=FLASH_WORKER)]
    # The build for the CPU runs beside a GPU too: the two have no kernel in common.
    return [replace(part, device="cpu"), *[replace(part, worker=LLAMA_CUDA_WORKER)] * (part.device != "cpu")]


def _models_by_engine(options: Options) -> dict[str, list[str]]:
    usual: dict[str, list[str]] = {}
    for model in options.models:
        usual.setdefault(_own_engine(model), []).append(model)
    for engine, pinned in PINNED.items():
        usual.setdefault(engine, []).extend(model for model in pinned if model in options.models)
    if not options.engines:
        return usual
    fitting = {engine: [model for model in options.models if _takes(engine, model)] for engine in options.engines}
    if idle := [engine for engine, models in fitting.items() if not models]:
        raise UsageError(f"None of these models is for --engine {idle[0]}.")
    if options.models is DEFAULT_MODELS:
        return {engine: usual.get(engine) or models for engine, models in fitting.items()}
    if left := [model for model in options.models if not any(model in models for models in fitting.values())]:
        raise UsageError(f"{left[0]} is a model for --engine {_own_engine(left[0])}.")
    return fitting


def _takes(engine: str, model: str) -> bool:
    own, packed = _own_engine(model), CATALOG[engine].packed
    return own == engine or (CATALOG[own].packed if packed else own == "transformers")


def _own_engine(model: str) -> str:
    scheme = split_name(model)[1]
    return scheme.engine if scheme else engine_of(model)


def _dtypes(model: str, engine: str) -> Sequence[str]:
    """Those that ``--dtype`` can choose. The other models run as they are stored."""
    spec = CATALOG[engine]
    return () if not spec.packed and (split_name(model)[1] or Path(model).expanduser().is_file()) else spec.dtypes
