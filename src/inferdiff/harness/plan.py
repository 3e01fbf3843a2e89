"""What a run checks: each model's engines, their dtypes, and what each pairing is able to show."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from inferdiff.engines.catalog import CATALOG, EngineSpec
from inferdiff.errors import UsageError
from inferdiff.formats.gguf import open_gguf
from inferdiff.formats.kinds import engine_of
from inferdiff.options import Options

ANY_DTYPE = "any"
"""The dtype of a check that runs no weights."""


@dataclass(frozen=True)
class Target:
    model: str
    engine: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.model}-{self.engine}-{self.device}-{self.dtype}"


@dataclass(frozen=True)
class Pairing:
    model: str
    engine: str
    spec: EngineSpec
    dtypes: tuple[str, ...]
    offers: frozenset[str]


def plan(options: Options) -> list[Pairing]:
    if options.reference is not None and (kind := engine_of(options.reference)) != "transformers":
        swapped = " Name the original first." if engine_of(options.models[0]) == "transformers" else ""
        title = CATALOG[kind].title
        raise UsageError(f"The reference must be a transformers model; {options.reference} is for {title}.{swapped}")
    pairings = []
    for model in options.models:
        own = engine_of(model)
        pairings += [_pairing(options, model, own, engine) for engine in options.engines or [own]]
    for dtype in options.dtypes:
        if not any(dtype in pairing.dtypes for pairing in pairings):
            raise UsageError(f"{' or '.join(options.models)} does not run as {dtype}{_why(pairings[0])}.")
    return pairings


def _pairing(options: Options, model: str, own: str, engine: str) -> Pairing:
    spec = CATALOG[engine]
    converts = own == "transformers" and "weights" in spec.offers
    if engine != own and not converts:
        raise UsageError(f"{model} is a model for --engine {own}; inferdiff cannot convert it for {engine}.")
    offers, dtypes = set(spec.offers), spec.dtypes
    if own == "llamacpp":
        file = open_gguf(Path(model).expanduser())
        dtypes = (file.dtype,)
        if not file.tensors:
            offers.discard("weights")
    offers.add("golden" if engine == "transformers" and options.reference is None else "converted")
    if (options.reference or model).startswith("tiny:"):  # their tokenizer of single characters is only a stand-in
        offers.discard("tokenizer")
    elif engine != "ctranslate2":
        offers.add("auto_tokenizer")
    if options.prompts or options.texts or options.replay is not None:
        offers.add("own_texts")
    if options.parallel or options.replay is not None:
        offers.add("parallel_text")
    chosen = tuple(dtype for dtype in dtypes if not options.dtypes or dtype in options.dtypes)
    return Pairing(model, engine, spec, chosen, frozenset(offers))


def _why(pairing: Pairing) -> str:
    if engine_of(pairing.model) == "llamacpp":
        return ": a GGUF file runs as it is stored, so leave out --dtype"
    return f" in {pairing.spec.title}, which has {', '.join(pairing.spec.dtypes)}"
