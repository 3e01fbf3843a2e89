"""From the two arguments of ``assert_agree`` to a reference and a candidate that can be compared."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from inferdiff.api import candidates
from inferdiff.api.candidates import Candidate, core_of, require_unquantized
from inferdiff.checks import metadata
from inferdiff.checks.evidence import Evidence
from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.interfaces import EngineInfo, Reference
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.scratch import Scratch
from inferdiff.core.target import Target
from inferdiff.engines import registry
from inferdiff.engines.mixins import RunsLocally
from inferdiff.engines.transformers.loading import describe, twin
from inferdiff.models import memory
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.facts import IN_THE_LOGITS
from inferdiff.models.files import ModelFiles, resolve
from inferdiff.models.text import CheckpointText, Text
from inferdiff.reference.opening import open_reference
from inferdiff.reference.truth import TransformersReference
from inferdiff.runner.loader import Loader
from inferdiff.runner.plan import plan

NAMES = (str, os.PathLike)


@dataclass
class Sides:
    """A reference and a candidate, loaded and ready to compare. ``name`` is the reference's."""

    reference: Reference
    name: str
    candidate: Candidate
    info: EngineInfo
    device: str
    dtype: str
    text: Text | None
    """The tokenizer of the reference's files. A loaded model has none."""
    notes: list[str] = field(default_factory=list)


def load(reference: Any, candidate: Any, dtype: str | None, new_tokens: int, stack: contextlib.ExitStack) -> Sides:
    """Load both arguments. ``stack`` holds the temporary files and the workers."""
    if not isinstance(candidate, NAMES) and not callable(candidate):
        raise TypeError(f"The candidate is a model, a model's name or a function, not {type(candidate).__name__}.")
    candidate_core = _core(candidate, "candidate") if isinstance(candidate, torch.nn.Module) else None
    reference_core = None if isinstance(reference, NAMES) else _core(reference, "reference")
    scratch = stack.enter_context(Scratch())
    device = _reference_device(reference_core if reference_core is not None else candidate_core)
    name = os.fspath(reference) if reference_core is None else type(reference_core).__name__
    if isinstance(candidate, NAMES):
        if reference_core is not None:
            _bare(reference_core).save_pretrained(scratch / name)
        original = name if reference_core is None else str(scratch / name)
        sides = _of_files(original, os.fspath(candidate), device, dtype, new_tokens, stack)
        sides.name = name
        if reference_core is not None:
            sides.text = None
        return sides
    dtype = _dtype(dtype, candidate_core if candidate_core is not None else reference_core)
    if reference_core is None:
        files = checkpoint(name, scratch)
        text = files.text()
        plain = open_reference(checkpoint_source(files.folder), files.parameters, device, dtype)
    else:
        text = None
        parameters = reference_core.num_parameters()
        room = memory.room_for_reference(parameters, device, dtype, None)
        resident = memory.holds_a_wide_copy(parameters, dtype, room)
        plain = TransformersReference(
            _bare(reference_core), device, dtype, resident_truth=resident, room=memory.free_bytes(device)
        )
    if candidate_core is None:
        return Sides(plain, name, candidates.Function(candidate, plain.info, dtype), plain.info, device, dtype, text)
    _require_one_model(plain.info, describe(candidate_core))
    notes = []
    if "_orig_mod" in candidate._modules:
        notes.append("torch.compile(model) leaves generate uncompiled; model.compile() does not.")
    model = candidates.Model(candidate, dtype, new_tokens)
    return Sides(plain, name, model, plain.info, str(candidate_core.device), dtype, text, notes)


def _reference_device(model: Any) -> str:
    """A loaded model's device if that is CUDA, else the CPU. Others, such as Apple's, lack the truth's float64."""
    return str(model.device) if model is not None and model.device.type == "cuda" else "cpu"


def text_beside(model: Any) -> Text:
    """The tokenizer in the place that a model was loaded from, if there is one."""
    name = core_of(model).name_or_path
    if Path(name).is_dir():
        return ModelFiles(name, Path(name)).text() if name else Text()
    with contextlib.suppress(UsageError):
        return CheckpointText(name, Path(name))
    return Text()


def _of_files(
    original: str, name: str, device: str, dtype: str | None, new_tokens: int, stack: contextlib.ExitStack
) -> Sides:
    if not isinstance(registry.owner_of(name), RunsLocally):
        raise UsageError("Recorded scores are checked by the command: inferdiff compare MODEL FILE")
    options = Options(models=[name], reference=original, device=device, dtypes=[dtype] if dtype else ())
    [pairing] = plan(options)
    if "weights" not in pairing.offers:
        raise NotRun(f"inferdiff cannot run the weights of {name}")
    loader = stack.enter_context(contextlib.closing(Loader(options)))
    subject = loader.load(Target(name, pairing.engine, device, pairing.dtypes[0]), pairing, {}, runs_weights=True)
    if any(fact in IN_THE_LOGITS for fact in subject.differences):  # rounding can hide these from the logits
        metadata.same_metadata(subject, Evidence())
    file = candidates.File(f"{name} in {pairing.plugin.title}", subject.engine, new_tokens)
    notes = [subject.caveat] if subject.caveat else []
    return Sides(subject.reference, original, file, subject.engine.info, device, subject.dtype, subject.text, notes)


def _core(model: Any, role: str) -> Any:
    """The model of transformers within an argument. ``role`` is "reference" or "candidate"."""
    core = core_of(model) if isinstance(model, torch.nn.Module) else None
    if core is None or not hasattr(model, "generate"):
        forms = {
            "reference": "The reference is such a model, its folder or its hub id, and comes first.",
            "candidate": "For another model, pass a function that takes token ids and returns its logits.",
        }
        raise TypeError(
            f"The {role} ({type(model).__name__}) is no model of transformers that generates text. {forms[role]}"
        )
    require_unquantized(core, role)
    if role == "reference" and any(parameter.is_meta for parameter in core.parameters()):
        raise UsageError("Some of the reference's weights are not in memory. Pass its folder or hub id instead.")
    return core


def _bare(model: Any) -> Any:
    """A copy that runs its classes' own code. A patch that both sides shared could never show."""
    try:
        copy = twin(model)
    except Exception as error:
        raise NotRun(f"the reference cannot be copied ({first_line(error)}): pass its folder instead") from error
    for module in copy.modules():
        for name in ("forward", "_hf_hook", "_compiled_call", "_cache"):
            vars(module).pop(name, None)
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    return copy


def checkpoint(name: str, scratch: Path) -> ModelFiles:
    if registry.owner_of(name) is not registry.DEFAULT:
        raise UsageError(f"The reference must be an unquantized transformers model, which {name} is not.")
    files = resolve(name, scratch)
    files.fetch_weights()
    return files


def _dtype(given: str | None, model: Any) -> str:
    dtype = given or ("float32" if model is None else str(model.dtype).removeprefix("torch."))
    if dtype not in DTYPES:
        raise UsageError(f"A model in {dtype} cannot be judged: dtype is one of {', '.join(DTYPES)}.")
    return dtype


def _require_one_model(reference: EngineInfo, candidate: EngineInfo) -> None:
    if reference.encoder_decoder != candidate.encoder_decoder:
        raise UsageError("The two are different models: only one of them has an encoder.")
    if reference.vocabulary != candidate.vocabulary:
        raise UsageError(
            f"The reference's vocabulary has {reference.vocabulary:,} tokens and the candidate's "
            f"{candidate.vocabulary:,}, so their logits cannot be compared."
        )
