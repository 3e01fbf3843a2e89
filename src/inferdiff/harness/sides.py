"""Load the two sides of a comparison for each kind of candidate: the engine, and the reference that suits it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from inferdiff.engines.base import Engine, Reference
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.engines.transformers.reference import TransformersReference
from inferdiff.formats.ctranslate2 import Ct2Folder, precision_of
from inferdiff.formats.gguf import GgufFile
from inferdiff.harness.hosts import is_importable
from inferdiff.models import conversion, memory, weights
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf import restore
from inferdiff.options import INTEGER_DTYPES
from inferdiff.trace import Floats, Precision

if TYPE_CHECKING:
    from inferdiff.harness.subject import Subject


def reference_dtype(engine: str, dtype: str) -> str:
    """llama.cpp keeps its activations in float32, whatever the file holds."""
    return {"transformers": dtype, "ctranslate2": precision_of(dtype).weights}.get(engine, "float32")


def load_sides(subject: Subject) -> tuple[Engine, Reference]:
    candidate = subject.candidate
    if isinstance(candidate, Ct2Folder):
        return _ctranslate2(subject, candidate)
    if isinstance(candidate, GgufFile):
        return _llamacpp(subject, candidate)
    assert isinstance(candidate, ModelFiles)
    return _transformers(subject, candidate)


def local_reference(subject: Subject, folder: Path, held: Iterable[tuple[str, Floats]] = ()) -> TransformersReference:
    arguments, keywords = _reference_call(subject, folder)
    return TransformersReference(*arguments, **keywords, weights=held)


def _reference_call(subject: Subject, folder: Path) -> tuple[tuple[Path, str, str], dict[str, Any]]:
    device, dtype = subject.target.device, reference_dtype(subject.target.engine, subject.dtype)
    resident = memory.needed_bytes(subject.sources.parameters, dtype, resident_truth=True) < memory.free_bytes(device)
    return (folder, device, dtype), {"resident_truth": resident}


def _transformers(subject: Subject, files: ModelFiles) -> tuple[Engine, Reference]:
    original = subject.sources.require_original()
    held = () if files is original else weights.held_weights(original.folder, weights.stored_dtype(files.folder))
    call = files.folder, subject.target.device, subject.dtype
    if subject.options.python is None:
        return TransformersEngine(*call), local_reference(subject, original.folder, held)
    # The reference is of the same release, so that a finding is a fault of that release and not a change since.
    engine = subject.host.build(subject.pairing.spec.adapter, *call)
    arguments, keywords = _reference_call(subject, original.folder)
    factory = "inferdiff.engines.transformers.reference:TransformersReference"
    return engine, subject.host.build_reference(factory, *arguments, **keywords, weights=list(held))


def _ctranslate2(subject: Subject, folder: Ct2Folder) -> tuple[Engine, Reference]:
    call = folder.path.absolute(), subject.target.device, subject.dtype
    engine = subject.host.build(subject.pairing.spec.adapter, *call)
    if subject.sources.original is None:
        host = subject.new_host(None) if subject.options.python and is_importable("ctranslate2") else subject.host
        return engine, host.build_reference("inferdiff.engines.ctranslate2.reference:PlainestPath", *call)
    computed = subject.dtype.partition("_")[0] if subject.dtype in INTEGER_DTYPES else None
    original = subject.sources.original.folder
    return engine, local_reference(subject, original, weights.held_weights(original, *folder.storage(), computed))


def _llamacpp(subject: Subject, file: GgufFile) -> tuple[Engine, Reference]:
    original = subject.sources.original
    folder = original.folder if original else conversion.to_checkpoint(file)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(decoder=True)
    names = (getattr(config, field, "") for field in ("hidden_act", "hidden_activation", "activation_function"))
    precision = replace(Precision.plain("float32"), activations=file.activations)
    if any("gelu" in str(name) for name in names):
        precision = replace(precision, gelu="float16")  # ggml looks it up in a table
    engine = subject.host.build(subject.pairing.spec.adapter, file.path.absolute(), subject.target.device, precision)
    return engine, local_reference(subject, folder, restore.held_weights(folder, file) if original else ())
