"""Whether this CPU clips CTranslate2's sums of int8 products, found by having the engine multiply.

Without VNNI, x86 multiplies bytes with an instruction that adds neighbouring products in 16 bits. oneDNN uses it on
every such CPU, and MKL on Intel's. So the answer depends on the CPU, on the build and on several variables.
"""

from __future__ import annotations

import functools
import platform

import ctranslate2
import numpy as np
from ctranslate2 import specs

from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.failures import engine_call
from inferdiff.core.scratch import Scratch

_WIDTH = 64
_WORDS = ["<unk>", "<s>", "</s>", *map(str, range(_WIDTH - 3))]


class Overflow:
    """Lets a worker answer for its own interpreter and variables."""

    def __init__(self) -> None:
        self.info = _overflows()


def overflow_warning(device: str, compute_type: str) -> str | None:
    """The caveat for results in int8 on a CPU that clips the sums, or on which that cannot be found out."""
    if device != "cpu" or not compute_type.startswith("int8"):
        return None
    try:
        if not _overflows():
            return None
    except (Crash, NotRun) as failure:  # no reason to leave the user's model unchecked
        return f"It is not known whether sums of int8 products overflow on this CPU: {failure}"
    return (
        "On this CPU, CTranslate2's sums of int8 products overflow 16 bits and are clipped. "
        "CT2_USE_MKL=1 avoids that on AMD's CPUs, and on Intel's it takes MKL_CBWR=COMPATIBLE too."
    )


@functools.cache
def _overflows() -> bool:
    """Multiplies ones by ones, which become the largest integers. The sum is the width, or about half if clipped."""
    if platform.machine() != "x86_64":
        return False
    with Scratch() as folder, engine_call("Multiplying ones"):
        _write_model_of_ones(str(folder))
        model = ctranslate2.Generator(str(folder), "cpu", compute_type="int8")
        # A library may have another kernel for a single row.
        sums = [np.array(model.forward_batch([[3] * rows])) for rows in (1, _WIDTH)]
    return not all(np.allclose(logits, _WIDTH, rtol=0.01) for logits in sums)


def _write_model_of_ones(folder: str) -> None:
    """A language model in which only the last product counts: its last norm gives ones, whatever comes in."""
    model = specs.TransformerDecoderModelSpec.from_config(num_layers=1, num_heads=1)
    decoder = model.decoder
    [layer] = decoder.layer
    ones = functools.partial(np.ones, dtype=np.float32)
    for norm in (layer.self_attention.layer_norm, layer.ffn.layer_norm, decoder.layer_norm):
        norm.gamma = np.zeros(_WIDTH, np.float32)
        norm.beta = ones(_WIDTH)
    fused, output = layer.self_attention.linear
    fused.weight = ones((3 * _WIDTH, _WIDTH))
    for square in (decoder.embeddings, output, layer.ffn.linear_0, layer.ffn.linear_1, decoder.projection):
        square.weight = ones((_WIDTH, _WIDTH))
    model.register_vocabulary(_WORDS)
    model.validate()
    model.save(folder)
