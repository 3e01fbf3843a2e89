"""What is wrong with the options of a run, found before any check runs."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.scratch import Scratch
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsElsewhere
from inferdiff.inputs.parallel_text import read_parallel
from inferdiff.inputs.texts import list_texts
from inferdiff.models import memory, remote_code
from inferdiff.models.kinds import Name
from inferdiff.models.logs import quiet
from inferdiff.settings.known import PACKAGED, read_issues


def why_no_check(options: Options) -> str:
    if options.checks:
        return f"No check of the chosen suites has a name with {' or '.join(map(repr, options.checks))}."
    if tuple(options.suites) == ("translation",):
        return "The translation suite needs --parallel SOURCE TARGET."
    if tuple(options.suites) == ("launch",):
        return "The launch suite needs --against engine, or a lossy flag, in: inferdiff check -- COMMAND"
    return f"No check of the suite {' or '.join(options.suites)} applies to this model and engine."


def check_files(options: Options) -> None:
    """Refuse a file of the user's that cannot be read."""
    read_issues([PACKAGED, *options.known_issues])
    if options.lora:
        from inferdiff.models.lora import Lora  # late: it imports torch

        Lora(options.lora)
    if options.parallel:
        read_parallel(*options.parallel)
    list_texts([*options.texts, *filter(None, [options.code])])


def check_reference(name: str, options: Options, original: str | None = None) -> None:
    """Before a server is started or asked anything: refuse local files that could not be streamed, if they must be.

    The files may take their config from an ``original``.
    """
    model = Name(name)
    if not (model.files or model.start) or isinstance(owner := registry.owner_of(name), RunsElsewhere):
        return
    from inferdiff.models.files import resolve  # late: these import torch
    from inferdiff.reference.opening import require_streamable

    device = options.device or "cpu"
    with Scratch() as scratch, quiet(), contextlib.suppress(NotRun):  # the checks will say why they cannot run
        remote_code.trust(options.trust_remote_code)
        files = owner.open(model, lambda text: resolve(text, scratch, generates=False))
        dtype = owner.reference_dtype("bfloat16", files)  # the server has not said its dtype, so take the smallest
        room = memory.room_for_reference(files.parameters, device, dtype, options.memory)
        if memory.must_stream(files.parameters, dtype, room):
            folder = resolve(original, scratch).folder if original and original != name else None
            require_streamable(files.weights(folder, dtype), dtype, room, options.memory)


def check_options(options: Options, suites: Collection[str], *, measures_loss: bool) -> None:
    """``suites`` are those of which a check will run."""
    check_files(options)
    if options.budget and not measures_loss and "budget" not in options.from_settings:
        what = "lossy flags" if options.command else "a quantized model"
        raise UsageError(f"--budget limits the loss of {what}, and this run measures none.")
    if options.update_goldens and "golden" not in suites:
        raise UsageError("--update-goldens needs the golden suite, which this run leaves out.")
    if options.goldens and not options.goldens.is_dir() and not options.update_goldens:
        raise UsageError(f"There is no folder of goldens at {options.goldens}. --update-goldens records them.")


def input_digests(options: Options) -> dict[str, str]:
    """The user's files by their content, which must be the same on each host and in each shard."""
    return {
        "prompts": digest(filter(None, [options.prompts])),
        "texts": digest(list_texts([*options.texts, *options.parallel, *filter(None, [options.code])])),
        "known issues": digest(options.known_issues),
    }


def digest(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
