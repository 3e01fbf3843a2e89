"""A server as the candidate: what it is taken to compute in, and whether it can hold the reference's weights."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from inferdiff.core.errors import UsageError
from inferdiff.core.options import DTYPES, FLOAT8, Options
from inferdiff.core.trace import Precision
from inferdiff.engines.llamacpp.plugin import LlamaCpp
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.served import Served
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import Fact, Facts
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.kinds import Name
from inferdiff.models.quantized.methods import method_of

_ASSUMED = "bfloat16"
"""The coarsest dtype that a server computes in by default, so its floor also covers float16."""
_QUANTIZED = "quantized"
_FLOAT8_WEIGHTS = re.compile(r"(mx|modelopt_|w8a8_)?fp8(_per_\w+)?")


def computed_in(served: Served, options: Options) -> str:
    """The dtype that the server is taken to compute in: as it states, else as --dtype tells, else bfloat16."""
    if len(options.dtypes) > 1 or "int16" in options.dtypes:
        raise UsageError(
            f"For a server, one --dtype says what it computes in: {', '.join(DTYPES)}, int8 for an 8-bit cache, "
            f"or {FLOAT8} if it quantizes the model itself."
        )
    stated = _stated_dtype(served, options)
    told = _told_dtype(options)
    _require_a_floor(served, options)
    contradicts_its_dtype = stated and told and told != stated
    contradicts_its_size = not stated and served.bits and told == "float32"
    if contradicts_its_dtype or contradicts_its_size:
        raise UsageError(f"{served.name} runs {stated or '16-bit'} weights, not {told}: leave out --dtype.")
    return stated or told or _ASSUMED


def _require_a_floor(served: Served, options: Options) -> None:
    """Refuse a server that says it loses more than any floor allows for, unless a --dtype of 8 bits overrules it."""
    if options.reference is None:
        return
    if _adds_quantization(served, options) and not _quantizes_itself(served, options):
        raise UsageError(
            f"{served.name} serves weights that are quantized as {served.quantization}, whose loss would look like a "
            "fault. Name the quantized files as the reference. If the server quantizes them as it loads, check it "
            f"without that, or {_without_the_model(served, options)}"
        )
    if served.coarse_cache and not _has_8_bit_cache(served, options):
        raise UsageError(
            f"{served.name} keeps its KV cache as {served.coarse_cache}, whose loss would look like a fault. Check it "
            f"with a cache of 16 bits or fp8_e4m3, or {_without_the_model(served, options)}"
        )


def _without_the_model(served: Served, options: Options) -> str:
    """How to check a server that the model is no reference for. It continues "Check it"."""
    return "with --against engine" if options.command else f"against itself: inferdiff check {served.name}"


def _adds_quantization(served: Served, options: Options) -> bool:
    """Whether the server's weights are quantized, and the reference's are not."""
    if not served.quantization or options.reference is None:
        return False
    name = Name(options.reference)
    return not (LlamaCpp().owns(name) or method_of(name))


def _told_dtype(options: Options) -> str:
    """The float type that --dtype names, without its 8-bit part. It is empty if there is none."""
    return "".join(options.dtypes).removeprefix("int8").removeprefix(FLOAT8).removeprefix("_")


def _has_8_bit_cache(served: Served, options: Options) -> bool:
    return served.float8_cache or "".join(options.dtypes).startswith(("int8", FLOAT8))


def _quantizes_itself(served: Served, options: Options) -> bool:
    """Whether the server turns the reference's weights into float8 as it loads them."""
    is_float8 = bool(_FLOAT8_WEIGHTS.fullmatch(served.quantization or ""))
    return FLOAT8 in options.dtypes or (is_float8 and _adds_quantization(served, options))


def _stated_dtype(served: Served, options: Options) -> str | None:
    """The dtype that the server states, or that the reference's GGUF file has."""
    reference = options.reference
    name = Name(reference) if reference else None
    if name and LlamaCpp().owns(name):
        file = GgufFile(name.path)
        if not file.tensors:
            raise UsageError(f"{reference} holds a vocabulary and no weights.")
        return file.dtype
    is_quantized = served.quantization or (served.bits or 16) < 15.5
    has_a_quantized_reference = name and method_of(name)
    if dialect_of(served).traits.runs_ggml and (has_a_quantized_reference or is_quantized):
        if reference is None:
            return _QUANTIZED
        size = f" of {served.bits:.1f} bits a weight" if served.bits else ""
        if options.command:
            raise UsageError(
                f"The command serves a GGUF file{size}, whose loss against {reference} would look like a fault. "
                "Name that file with -m in the command, or use --against engine."
            )
        raise UsageError(
            f"{served.name} serves a GGUF file{size}, whose loss would look like a fault. Name that file as the "
            "reference: inferdiff compare FILE.gguf URL"
        )
    return served.dtype


def facts_of(served: Served) -> Facts:
    """What the server says of its model."""
    sizes = {facts.HIDDEN: served.hidden, facts.VOCABULARY: served.vocabulary, facts.CONTEXT: served.context}
    stated = {name: Fact(size, "/v1/models") for name, size in sizes.items() if size}
    return stated | {facts.KIND: facts.kind(False, "/v1/completions")}


def require_same_model(served: Served, reference: str, expected: Facts, file: object) -> None:
    """Refuse a server that describes another model than the reference, which has these facts and this file."""
    actual = facts_of(served)
    differing = [name for name in facts.differences(expected, actual) if name != facts.CONTEXT]
    differences = [f"{name} {expected[name]} against {actual[name]}" for name in differing]
    if isinstance(file, GgufFile) and served.bits and not differences:
        bits = 8 * file.size / file.parameters
        if not math.isclose(bits, served.bits, rel_tol=0.01):
            differences.append(f"{bits:.2f} bits a weight against {served.bits:.2f}")
    if differences:
        raise UsageError(f"{reference} is not the model that {served.name} serves: {'; '.join(differences)}.")


def runs_ggml(served: Served, file: object) -> bool:
    """Whether the server computes with ggml's kernels, as its kind or the reference's ``file`` shows."""
    return dialect_of(served).traits.runs_ggml or isinstance(file, GgufFile)


def truncates(served: Served, dtype: str) -> bool:
    """Whether the server's kernels may round towards zero."""
    return not served.on_a_gpu and dialect_of(served).truncates(dtype)


def precision_of(served: Served, file: Artifact, options: Options) -> Precision:
    """The coarsest precision that the server's defaults give on any device. No server says which kernels it runs."""
    dtype = computed_in(served, options)
    has_8_bit_cache = _has_8_bit_cache(served, options)
    if runs_ggml(served, file):
        return _precision_of_ggml(file, dtype, cache="int8" if has_8_bit_cache else "float16")
    precision = file.precision(dtype)
    if has_8_bit_cache:
        precision = replace(precision, cache="float8")
    if _quantizes_itself(served, options):
        precision = replace(precision, activations="float8/row", matrices="float8/row")
    return precision


def _precision_of_ggml(file: Artifact, dtype: str, cache: str) -> Precision:
    inputs = "int8" if dtype == _QUANTIZED else dtype
    if isinstance(file, GgufFile):
        inputs = file.activations
    formats = dict.fromkeys(("accumulation", "attention_weights", "attention_sum", "gelu"), "float16")
    formats |= dict.fromkeys(("cache", "queries"), cache)
    return Precision("float32", "float16" if inputs == "float32" else inputs, **formats)


def assumptions(served: Served, file: object, options: Options) -> str | None:
    """The sentence that tells the user what the floor assumes of the server, if it assumes anything."""
    assumed = []
    if not (_stated_dtype(served, options) or _told_dtype(options)):
        assumed.append(f"{_ASSUMED} (see --dtype)")
    if served.bits is None and not (served.quantization or _quantizes_itself(served, options)):
        assumed.append(f"the reference's weights, not quantized further (--dtype {FLOAT8} if they are)")
    if not _has_8_bit_cache(served, options):
        assumed.append("a cache that is not quantized (--dtype int8 for one of 8 bits)")
    if runs_ggml(served, file):
        assumed.append("sums in float16")
    if truncates(served, computed_in(served, options)):
        assumed.append("kernels that round towards zero, as on a CPU")
    if options.reference is None or not assumed:
        return None
    return f"The floor assumes what the server does not say: {'; '.join(assumed)}."


def needs_reference(served: Served, options: Options) -> str:
    """What the user must do for a check that needs the model beside the server."""
    if options.command:
        return "add `--against model`, if the model can be loaded beside the server"
    reference = "FILE.gguf" if dialect_of(served).traits.runs_ggml else "MODEL"
    return f"run `inferdiff compare {reference} {served.name}`"
