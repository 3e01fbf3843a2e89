"""What a run checks: each model's engines, their dtypes, and what each pairing is able to show."""

from __future__ import annotations

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsElsewhere, StartsServer
from inferdiff.engines.pairing import Pairing, pair
from inferdiff.engines.registry import CATALOG, owner_of
from inferdiff.models.schemes import DEFAULT_SCHEMES, SEPARATOR, parse_scheme


def plan(options: Options) -> list[Pairing]:
    registry.require(options.engines, options.python)
    owners = [*map(owner_of, options.models)]
    for plugin in registry.BUILT_IN.values():
        if isinstance(plugin, RunsElsewhere):
            plugin.check_options(options)
    if options.reference is not None:
        for owner in owners:
            owner.check_reference(options.reference, owner_of(options.reference))
    pairings = []
    for model in dict.fromkeys(model for name in options.models for model in _with_schemes(name, options)):
        owner = owner_of(model)
        fitting = [CATALOG[engine] for engine in options.engines if CATALOG[engine].takes(owner)]
        if options.engines and not fitting:
            raise UsageError(f"{model} is a model for --engine {owner.name}, not for {' or '.join(options.engines)}.")
        pairings += [pair(plugin, model, options) for plugin in fitting or [owner]]
    if idle := set(options.engines) - {pairing.engine for pairing in pairings}:
        raise UsageError(f"{options.models[0]} is a model for --engine {pairings[0].engine}, not for {min(idle)}.")
    if options.server_args:
        started = [plugin.name for plugin in registry.BUILT_IN.values() if isinstance(plugin, StartsServer)]
        if not set(started) & set(options.engines):
            raise UsageError(
                f"--server-args is for a server that inferdiff starts: add --engine {' or '.join(started)}."
            )
    for dtype in options.dtypes:
        if not any(dtype in pairing.dtypes for pairing in pairings):
            raise UsageError(f"{' or '.join(options.models)} does not run as {dtype}{_why(pairings[0])}.")
    return pairings


def _with_schemes(model: str, options: Options) -> list[str]:
    plain = owner_of(model) is registry.DEFAULT and options.reference is None
    if options.quantize and not plain:
        raise UsageError(f"--quantize takes an unquantized transformers model, which {model} is not.")
    if plain and not options.quantize and options.names("quantization"):
        quantized = (f"{model}{SEPARATOR}{scheme}" for scheme in DEFAULT_SCHEMES)
        return [model, *(name for name in quantized if not options.engines or owner_of(name).name in options.engines)]
    return [f"{model}{SEPARATOR}{parse_scheme(scheme).name}" for scheme in options.quantize] or [model]


def _why(pairing: Pairing) -> str:
    if pairing.plugin.runs_as_stored(pairing.model):
        return ": it runs as it is stored, so leave out --dtype"
    return f" in {pairing.plugin.title}, which has {', '.join(pairing.plugin.dtypes)}"
