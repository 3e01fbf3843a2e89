"""What a run checks: each model's engines, their dtypes, and what each pairing is able to show."""

from __future__ import annotations

import re
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.options import DTYPES, Options
from inferdiff.engines import registry
from inferdiff.engines.pairing import Pairing
from inferdiff.engines.registry import CATALOG
from inferdiff.engines.server import assumptions
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.models.gguf.file import open_gguf
from inferdiff.models.kinds import engine_of
from inferdiff.models.packed import Packed, quantization_of
from inferdiff.models.schemes import DEFAULT_SCHEMES, SEPARATOR, parse_scheme, split_name
from inferdiff.models.tiny import WITH_BPE
from inferdiff.models.urls import is_url


def plan(options: Options) -> list[Pairing]:
    registry.require(options.engines, options.python)
    _require_fitting_names(options)
    pairings = []
    for model in dict.fromkeys(each for name in options.models for each in _with_schemes(name, options)):
        own = _own_engine(model)
        fitting = [engine for engine in options.engines if _runs(engine, own)]
        if options.engines and not fitting:
            raise UsageError(f"{model} is a model for --engine {own}, not for {' or '.join(options.engines)}.")
        pairings += [_pairing(options, model, own, engine) for engine in fitting or [own]]
    if idle := set(options.engines) - {pairing.engine for pairing in pairings}:
        raise UsageError(f"{options.models[0]} is a model for --engine {pairings[0].engine}, not for {min(idle)}.")
    for dtype in options.dtypes:
        if not any(dtype in pairing.dtypes for pairing in pairings):
            raise UsageError(f"{' or '.join(options.models)} does not run as {dtype}{_why(pairings[0])}.")
    return pairings


def _require_fitting_names(options: Options) -> None:
    urls = [model for model in options.models if is_url(model) and engine_of(model)]
    kind = "transformers" if options.reference is None else engine_of(options.reference)
    if kind == "server":
        raise UsageError("A server cannot be the reference. Name its model first: inferdiff compare MODEL URL")
    if kind != "transformers" and len(urls) < len(options.models):
        swapped = " Name the original first." if engine_of(options.models[0]) == "transformers" else ""
        raise UsageError(
            f"The reference must be an unquantized transformers model; {options.reference} is for "
            f"{CATALOG[kind].title}.{swapped}"
        )
    standing = "served-model" in options.from_settings
    if not urls and ("server" in options.engines or (options.served_model and not standing)):
        flag = "--engine server" if "server" in options.engines else "--served-model"
        raise UsageError(f"{flag} needs the URL of a running server: inferdiff compare MODEL http://HOST:PORT")


def _with_schemes(model: str, options: Options) -> list[str]:
    plain = _own_engine(model) == "transformers" and options.reference is None
    if options.quantize and not plain:
        raise UsageError(f"--quantize takes an unquantized transformers model, which {model} is not.")
    schemes = options.quantize
    if plain and not schemes and options.names("quantization"):
        schemes = [
            each for each in DEFAULT_SCHEMES if not options.engines or parse_scheme(each).engine in options.engines
        ]
        return [model, *(f"{model}{SEPARATOR}{scheme}" for scheme in schemes)]
    return [f"{model}{SEPARATOR}{parse_scheme(scheme).name}" for scheme in schemes] or [model]


def _own_engine(model: str) -> str:
    base, scheme = split_name(model)
    if scheme and engine_of(base) != "transformers":
        raise UsageError(f"Only an unquantized transformers model can be quantized, which {base} is not.")
    return scheme.engine if scheme else engine_of(model)


def _runs(engine: str, own: str) -> bool:
    if own == "transformers":
        return "weights" in CATALOG[engine].offers and not CATALOG[engine].packed and engine != "server"
    return engine == own or (CATALOG[own].packed and CATALOG[engine].packed)


def _pairing(options: Options, model: str, own: str, engine: str) -> Pairing:
    spec, (base, scheme) = CATALOG[engine], split_name(model)
    if engine == "server":
        served = assumptions.served_at(model, options)
        return Pairing(served.name, engine, spec, (assumptions.dtype_of(served, options),), spec.offers, (), served)
    offers, dtypes = set(spec.offers), spec.dtypes
    quantized = dtypes if spec.packed else ()
    if scheme and not spec.packed:
        dtypes = quantized = (scheme.name,)
    elif own == "llamacpp":
        file = open_gguf(Path(model).expanduser())
        dtypes = (file.dtype,)
        quantized = () if file.dtype in DTYPES else dtypes
        if not file.tensors:
            offers.discard("weights")
    elif own == "ctranslate2":
        quantized = tuple(filter(None, Ct2Folder(Path(model).expanduser()).storage()[1:]))
    elif settings := quantization_of(folder := Path(model).expanduser()):
        Packed(model, folder, settings)  # refuses a method that no engine here reads, before its dtypes are refused
    offers.add("golden" if engine == "transformers" and options.reference is None else "converted")
    if spec.third_party and options.reference is None:  # it runs the original itself
        offers.discard("converted")
    if re.match(rf"tiny:(?!{WITH_BPE}\b)", options.reference or base):  # their tokenizer is only a stand-in
        offers.discard("tokenizer")
    elif "tokenizer" in offers or engine == "transformers":
        offers.add("auto_tokenizer")
    if options.prompts or options.texts or options.replay is not None:
        offers.add("own_texts")
    if options.parallel or options.replay is not None:
        offers.add("parallel_text")
    chosen = tuple(dtype for dtype in dtypes if not options.dtypes or dtype in options.dtypes)
    return Pairing(model, engine, spec, chosen, frozenset(offers | {"quantized"}), quantized)


def _why(pairing: Pairing) -> str:
    if _own_engine(pairing.model) == "llamacpp" or split_name(pairing.model)[1]:
        return ": it runs as it is stored, so leave out --dtype"
    return f" in {pairing.spec.title}, which has {', '.join(pairing.spec.dtypes)}"
