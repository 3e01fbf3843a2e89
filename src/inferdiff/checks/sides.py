"""Load the two sides of a comparison for each kind of candidate: the engine, and the reference that suits it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import transformers

from inferdiff.core.interfaces import Engine, Reference
from inferdiff.core.options import INTEGER_DTYPES
from inferdiff.core.trace import Floats, Precision
from inferdiff.engines.hosts import is_importable
from inferdiff.engines.server import assumptions
from inferdiff.engines.server.describing import Served
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.models import conversion, memory, unpacking, weights
from inferdiff.models.ctranslate2 import Ct2Folder, precision_of
from inferdiff.models.facts import VOCABULARY
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf import restore
from inferdiff.models.gguf.file import GgufFile
from inferdiff.reference.truth import TransformersReference

if TYPE_CHECKING:
    from inferdiff.checks.sources import Sources
    from inferdiff.checks.subject import Subject
    from inferdiff.engines.pairing import Pairing


def reference_dtype(engine: str, dtype: str) -> str:
    """llama.cpp keeps its activations in float32, whatever the file holds."""
    return "float32" if engine == "llamacpp" else precision_of(dtype).weights


def too_large(sources: Sources, pairing: Pairing, device: str, dtype: str) -> str | None:
    """Only the engine must fit, since a reference can be offloaded. But inferdiff converts a model in memory."""
    engine, parameters = pairing.engine, sources.parameters
    if engine == "server":
        return None
    reads_others = engine in ("ctranslate2", "llamacpp") or pairing.spec.packed
    converts = sources.original is None or (sources.given is sources.original and reads_others)
    if converts and (reason := memory.too_large(parameters, "cpu", reference_dtype(engine, dtype))):
        return reason
    return memory.too_large(parameters, device, "int4" if pairing.spec.packed else dtype)


def load_engine(subject: Subject) -> Engine:
    if subject.pairing.served:
        return _server(subject, subject.pairing.served)
    candidate, device, adapter = subject.candidate, subject.target.device, subject.pairing.spec.adapter
    engine: Engine
    if isinstance(candidate, GgufFile):
        engine = subject.host.build(adapter, candidate.path.absolute(), device, _ggml_precision(subject, candidate))
    elif subject.target.engine == "transformers" and subject.options.python is None:
        assert isinstance(candidate, ModelFiles)
        engine = TransformersEngine(candidate.folder, device, subject.dtype)
    else:
        path = candidate.folder if isinstance(candidate, ModelFiles) else candidate.path
        engine = subject.host.build(adapter, path.absolute(), device, subject.dtype)
    return engine


def _server(subject: Subject, served: Served) -> Engine:
    given, options = subject.sources.given, subject.options
    vocabulary = subject.sources.facts(given).get(VOCABULARY)
    precision, caveat = (
        assumptions.precision_of(served, given, options),
        assumptions.assumptions(served, given, options),
    )
    return cast(
        Engine, ServerEngine(served, options.timeout, precision, vocabulary.value if vocabulary else None, caveat)
    )


def load_reference(subject: Subject) -> Reference:
    """The original's model, with its weights as the candidate should hold them."""
    candidate, original, device = subject.candidate, subject.sources.original, subject.target.device
    if isinstance(candidate, Ct2Folder) and original is None:
        host = subject.new_host(None) if subject.options.python and is_importable("ctranslate2") else subject.host
        factory = "inferdiff.engines.ctranslate2.reference:PlainestPath"
        return host.build_reference(factory, candidate.path.absolute(), device, subject.dtype)
    dtype = reference_dtype(subject.target.engine, subject.dtype)
    if served := subject.pairing.served:
        dtype = assumptions.precision_of(served, candidate, subject.options).weights
    placement = memory.reference_placement(subject.sources.parameters, device, dtype)
    call, held = (_checkpoint(subject), device, dtype), _held_weights(subject, original) if original else ()
    if subject.target.engine != "transformers" or subject.options.python is None:
        return TransformersReference(*call, **placement, weights=held)
    # Of the same release as the engine, so that a finding is a fault of that release and not a change since.
    factory = "inferdiff.reference.truth:TransformersReference"
    return subject.host.build_reference(factory, *call, **placement, weights=list(held))


def _checkpoint(subject: Subject) -> Path:
    """The original, or else a checkpoint of all that the candidate's own files say."""
    candidate = subject.candidate
    if subject.sources.original:
        return subject.sources.original.folder.absolute()
    assert isinstance(candidate, GgufFile | ModelFiles)
    return conversion.to_checkpoint(candidate) if isinstance(candidate, GgufFile) else conversion.unpacked(candidate)


def _held_weights(subject: Subject, original: ModelFiles) -> Iterable[tuple[str, Floats]]:
    candidate = subject.candidate
    if (served := subject.pairing.served) and assumptions.runs_ggml(served, candidate):
        rounded = weights.held_weights(original.folder, assumptions.computed_in(served, subject.options))
        return (each for each in rounded if each[1].ndim > 1)  # a GGUF file keeps its vectors in float32
    if isinstance(candidate, GgufFile):
        return restore.held_weights(original.folder, candidate)
    if isinstance(candidate, Ct2Folder):
        computed = subject.dtype.partition("_")[0] if subject.dtype in INTEGER_DTYPES else None
        return weights.held_weights(original.folder, *candidate.storage(), computed)
    assert isinstance(candidate, ModelFiles)
    if candidate.packed:
        return unpacking.held_weights(original.folder, candidate.packed)
    return (
        () if candidate is original else weights.held_weights(original.folder, weights.stored_dtype(candidate.folder))
    )


def _ggml_precision(subject: Subject, file: GgufFile) -> Precision:
    config = transformers.AutoConfig.from_pretrained(_checkpoint(subject), trust_remote_code=False)
    fields = ("hidden_act", "hidden_activation", "activation_function")
    has_gelu = any("gelu" in str(getattr(config.get_text_config(decoder=True), field, "")) for field in fields)
    # ggml looks GELU up in a table.
    return replace(Precision.plain("float32"), activations=file.activations, gelu="float16" if has_gelu else "float32")
