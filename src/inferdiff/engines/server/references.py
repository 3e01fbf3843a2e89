"""For a launch command: the model that it names, and the best reference that can be had for it."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.launch import Launch, Role
from inferdiff.core.options import AGAINST_ENGINE, AGAINST_MODEL, Options
from inferdiff.core.paths import user_path
from inferdiff.core.secrets import without_secrets
from inferdiff.engines.server.programs import read_command
from inferdiff.engines.server.programs.base import Program
from inferdiff.models import bare_config, memory
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.kinds import Name
from inferdiff.models.packed.layout import has_plain_weights

_MOST_PARAMETERS_ON_A_CPU = 2_000_000_000
"""Past this size, the reference's passes take hours on a CPU, so the user must ask for them."""


def launch_of(options: Options) -> tuple[Program, Launch]:
    """The user's command. A flag that the user accepts is part of the model, so every run keeps it."""
    program, launch = read_command(options.command)
    accepted = {_long_name(program, name) for name in options.accepted_flags}
    missing = accepted - {setting.name for setting in launch.settings}
    if missing and "accept" not in options.from_settings:
        raise UsageError(f"You accept {min(missing)}, but the launch command does not have it.")
    settings = [
        replace(setting, role=Role.ACCEPTED) if setting.name in accepted and not setting.role.is_kept else setting
        for setting in launch.settings
    ]
    return program, replace(launch, settings=tuple(settings))


def _long_name(program: Program, accepted: str) -> str:
    """The long name of a flag or variable, which ``--accept`` takes without its dashes."""
    bare = accepted.lstrip("-")
    for spelling in (f"--{bare}", f"-{bare}", bare):
        if program.knows(spelling):
            return program.long_name(spelling)
    return bare if bare.isupper() else f"--{bare}"


def with_the_command(options: Options) -> Options:
    """The options with the command's model and its reference. Options that have both come back as they are."""
    if not options.command:
        return options
    _refuse_what_does_not_apply(options)
    program, launch = launch_of(options)
    loaded = program.model_of(launch)
    # Options that were completed before have the program's title for a model that nothing names.
    given = options.models[0] if options.names_models and options.models[0] != program.title else None
    if given and not loaded and not options.served_model and not os.path.exists(user_path(given)):  # noqa: PTH110 (never raises)
        options = replace(options, served_model=given)  # a name in the server's own store
    has_files = bool(loaded or (given and given != options.served_model))
    [model] = without_secrets([given or loaded or options.served_model or program.title])
    options = replace(options, models=[model])
    if options.against not in (None, AGAINST_MODEL) or options.against_because:
        return options
    obstacle = (
        _obstacle_in(launch)
        if has_files
        else f"the command names no files: give them as in `inferdiff check MODEL -- {program.example}`"
    )
    obstacle = obstacle or (None if given else program.why_no_files(launch))
    obstacle = obstacle or _obstacle_to_loading(model, _gguf_file_in(program, launch), options)
    if obstacle is None:
        return replace(options, against=AGAINST_MODEL, against_because="it can be loaded beside the server")
    if options.against == AGAINST_MODEL:
        raise UsageError(f"The model cannot be the reference: {obstacle}. Use --against engine.")
    return replace(options, against=AGAINST_ENGINE, against_because=obstacle)


def _refuse_what_does_not_apply(options: Options) -> None:
    if len(options.models) > 1 and options.names_models:
        raise UsageError("A launch command serves one model, so name at most one.")
    others = {
        "--engine": set(options.engines) - {"server"},
        "--server-args": options.server_args,
        "--quantize": options.quantize,
        "--python": options.python,
        "a reference": options.reference,
        "--shard": options.shard,
    }
    for name, value in others.items():
        if value:
            raise UsageError(f"The launch command says how the model is run, so leave out {name}.")


def _obstacle_in(launch: Launch) -> str | None:
    if unknown_to_it := launch.having(Role.ACCEPTED, Role.TEMPLATE_OPTION):
        return f"the model's files do not say what {unknown_to_it[0].name} does"
    return None


def _obstacle_to_loading(model: str, file: Path | None, options: Options) -> str | None:
    """Why transformers cannot be the reference for these files, or should not be unless the user asks for it."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return "torch and transformers are not installed, which --against model needs"
    try:
        parameters = _parameters(model, file)
    except (UsageError, NotRun) as error:
        return str(error).rstrip(".")
    if options.against == AGAINST_MODEL or options.memory:
        return None
    device = options.device or "cpu"
    if device == "cpu" and parameters > _MOST_PARAMETERS_ON_A_CPU:
        return f"{parameters:,} parameters are slow in transformers on a CPU, so only --against model loads them"
    shortage = memory.too_large(parameters, device, "float32", copies=2)
    return shortage and f"{shortage}, so only --against model streams them"


def _parameters(model: str, file: Path | None) -> int:
    """The size of a model that transformers can run. Raises ``NotRun`` or ``UsageError`` for any other.

    ``file`` is the GGUF file that the command serves.
    """
    from inferdiff.models.files import resolve  # late: these import torch
    from inferdiff.models.gguf.restore import open_gguf

    name = Name(model)
    if name.is_a_gguf_file:
        open_gguf(name.path).weights(None, "float32")
        return open_gguf(name.path).parameters
    with tempfile.TemporaryDirectory() as scratch:
        original = resolve(model, Path(scratch))
        if file and _gives_only_the_config(model, file):
            served = open_gguf(file)
            bare_config.require_agreement(original, served)
            if not (original.on_hub and served.reads_original_weights(original.folder)):  # those are yet to come
                served.weights(original.folder, "float32")
        return original.parameters


def files_of_the_reference(options: Options) -> str:
    """The files whose weights the reference takes: the model's, or those of the GGUF file that the command serves."""
    model = options.models[0]
    file = _gguf_file_in(*launch_of(options))
    return str(file) if file and _gives_only_the_config(model, file) else model


def _gguf_file_in(program: Program, launch: Launch) -> Path | None:
    """The GGUF file that the command names, if it is on this machine."""
    loaded = program.model_of(launch)
    if not loaded or program.why_no_files(launch) or not os.path.isfile(user_path(loaded)):  # noqa: PTH113 (never raises)
        return None
    name = Name(loaded)
    return name.path if name.is_a_gguf_file else None


def _gives_only_the_config(model: str, file: Path) -> bool:
    """Whether ``model`` is a checkpoint that lacks the file's weights: those are quantized, or it has none at all."""
    name = Name(model)
    if name.start is not None:
        return False
    return GgufFile(file).is_quantized or (bool(name.files) and not has_plain_weights(name.path))
