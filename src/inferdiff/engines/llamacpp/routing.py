"""The experts that llama.cpp chooses, read from its graph as it is computed."""

from __future__ import annotations

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np

from inferdiff.core.trace import UNSEEN, Ints

_CHOICES = b"ffn_moe_topk-"
"""The name of a layer's node, up to the layer's number."""


class _Tensor(ctypes.Structure):
    """How ``ggml_tensor`` starts."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
    )


def _function(name: str, returns: Any, *takes: Any) -> Any:
    return ctypes.CFUNCTYPE(returns, *takes)((name, llama_cpp.llama_cpp._lib))


class Routing:
    def __init__(self) -> None:
        pointer = ctypes.c_void_p
        size = ctypes.c_size_t
        self._name = _function("ggml_get_name", ctypes.c_char_p, pointer)
        self._read = _function("ggml_backend_tensor_get", None, pointer, pointer, size, size)
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._see)
        self._seen: dict[int, list[Ints]] = defaultdict(list)
        self._chosen: dict[int, Ints] = {}

    @contextlib.contextmanager
    def in_new_contexts(self) -> Iterator[None]:
        settings = llama_cpp.llama_context_default_params()
        settings.cb_eval = self._callback
        with mock.patch.object(llama_cpp.llama_cpp, "llama_context_default_params", return_value=settings):
            yield

    def follow(self, llama: Any) -> None:
        """Keep the choices of each batch that this model decodes, by position."""
        decode = llama._ctx.decode
        context = llama.n_ctx()

        def watched(batch: Any) -> None:
            self._seen.clear()
            decode(batch)
            start = batch.batch.pos[0]
            end = start + batch.n_tokens()
            for layer, parts in self._seen.items():
                rows = np.concatenate(parts)  # the last layer runs only where logits are wanted
                chosen = self._chosen.setdefault(layer, np.full((context, rows.shape[1]), UNSEEN))
                chosen[start:] = UNSEEN
                chosen[end - len(rows) : end] = rows

        llama._ctx.decode = watched

    def routes(self, length: int) -> tuple[Ints, ...] | None:
        return tuple(self._chosen[layer][:length].copy() for layer in sorted(self._chosen)) or None

    def _see(self, pointer: int, asks: bool, _: object) -> bool:
        """ggml calls this for each node: first it ``asks`` whether the node is wanted, and then it shows it."""
        name: bytes = self._name(pointer)
        layer = name.removeprefix(_CHOICES)
        if asks:
            return name != layer and layer.isdigit()
        tensor = _Tensor.from_address(pointer)
        count, tokens = tensor.sizes[:2]
        stride = tensor.strides[1] // 4  # in values of 32 bits
        rows = np.zeros((tokens, stride), np.int32)
        if tokens:
            self._read(pointer, rows.ctypes.data, 0, 4 * ((tokens - 1) * stride + count))
        self._seen[int(layer)].append(rows[:, :count])
        return True
