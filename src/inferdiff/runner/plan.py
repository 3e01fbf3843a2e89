"""What a run checks: each model's engines, their dtypes, and what each pairing is able to show."""

from __future__ import annotations

from inferdiff.core.errors import UsageError
from inferdiff.core.options import ACCEPTED_FLAG, AGAINST_ENGINE, AGAINST_ITSELF, AGAINST_MODEL, Options
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsElsewhere, StartsServer
from inferdiff.engines.pairing import Pairing, pair
from inferdiff.engines.registry import CATALOG, LAUNCHES, owner_of
from inferdiff.inputs.prompts import read_prompt_file
from inferdiff.models.schemes import DEFAULT_SCHEMES, SEPARATOR, parse_scheme
from inferdiff.models.urls import is_url
from inferdiff.runner import preflight


def plan(options: Options) -> list[Pairing]:
    if options.command:
        preflight.check_files(options)  # a server can take minutes to start
        if options.prompts:
            read_prompt_file(options.prompts)
        options = LAUNCHES.completed(options)
        if options.against == AGAINST_MODEL:
            preflight.check_reference(LAUNCHES.reference_files(options), options, options.models[0])
        return [pair(LAUNCHES, options.models[0], options)]
    _check_against(options)
    registry.require(options.engines, options.python)
    owners = [*map(owner_of, options.models)]
    for plugin in registry.BUILT_IN.values():
        if isinstance(plugin, RunsElsewhere):
            plugin.check_options(options)
    if options.reference is not None:
        for owner in owners:
            owner.check_reference(options.reference, owner_of(options.reference))
        if any(map(is_url, options.models)) and not options.records:
            preflight.check_reference(options.reference, options)
    pairings = []
    for model in dict.fromkeys(model for name in options.models for model in _with_schemes(name, options)):
        owner = owner_of(model)
        named = [owner if engine == owner.name else CATALOG[engine] for engine in options.engines]
        fitting = [plugin for plugin in named if plugin.takes(owner)]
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


def _check_against(options: Options) -> None:
    """Without a launch command, the arguments have already said what the reference is."""
    if options.accepted_flags and "accept" not in options.from_settings:
        raise UsageError(f"--accept {ACCEPTED_FLAG}NAME is for a launch command: inferdiff check -- COMMAND")
    if options.against is None or "against" in options.from_settings:
        return
    if options.against == AGAINST_ENGINE:
        raise UsageError("--against engine restarts the server, so it needs its command: inferdiff check -- COMMAND")
    has_only_a_url = options.reference is None and any(map(is_url, options.models))
    if options.against == AGAINST_MODEL and has_only_a_url:
        raise UsageError("--against model needs the model that the server has loaded: inferdiff compare MODEL URL")
    if options.against == AGAINST_ITSELF and not has_only_a_url:
        raise UsageError("--against itself is for a server: inferdiff check URL, or inferdiff check -- COMMAND")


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
