"""A folder of ONNX Runtime GenAI as an artifact: its config, and the weights in its graph."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.trace import Floats, Precision
from inferdiff.engines.onnx import matching
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact
from inferdiff.models.facts import Fact, Facts
from inferdiff.models.json_files import read_config
from inferdiff.models.overlay import Converted
from inferdiff.models.packed.layout import unpack_bytes
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.weight_source import WeightSource

_FLOATS = {"FLOAT": "float32", "FLOAT16": "float16", "BFLOAT16": "bfloat16"}
_ROUNDS_TO = {2: "float16", 3: "bfloat16", 4: "int8"}
"""What ``MatMulNBits`` may round its inputs to, by its ``accuracy_level``."""
_FACTS = {
    facts.LAYERS: "num_hidden_layers",
    facts.HIDDEN: "hidden_size",
    facts.HEADS: "num_attention_heads",
    facts.KV_HEADS: "num_key_value_heads",
    facts.VOCABULARY: "vocab_size",
    facts.CONTEXT: "context_length",
}
_HEAD = "lm_head.weight"
_UNREAD = ("QMoE", "DequantizeLinear", "MatMulInteger", "DynamicQuantizeMatMul")


class OnnxFolder(Artifact):
    def __init__(self, path: Path) -> None:
        self.path = path
        model = read_config(path / "genai_config.json").get("model")
        if not isinstance(model, dict) or not isinstance(model.get("decoder"), dict):
            raise UsageError(f"The genai_config.json of {path} describes no decoder.")
        self._config = model | model["decoder"]
        file = path / str(self._config.get("filename", "model.onnx"))
        try:
            self._graph = onnx_ir.load(file).graph
        except Exception as error:
            raise UsageError(f"Cannot read {file} ({first_line(error)}).") from error
        self._packed = {_name(node.inputs[1]): node for node in self._graph if node.op_type == "MatMulNBits"}
        scales = {tensor for node in self._packed.values() for tensor in node.inputs[2:5]}
        self._floats = {
            _name(value): value
            for value in self._graph.initializers.values()
            if value.dtype.name in _FLOATS and value not in scales and value.name.endswith(("weight", "bias"))
        }
        self._shapes = {name: tuple(value.shape) for name, value in self._floats.items()}
        self._shapes |= {name: (_setting(node, "N"), _setting(node, "K")) for name, node in self._packed.items()}
        self.parameters = sum(int(np.prod(shape)) for shape in self._shapes.values())

    @property
    def size(self) -> int:
        return sum(value.const_value.nbytes for value in self._graph.initializers.values())

    @cached_property
    def _computed(self) -> str:
        kinds = [_FLOATS[tensor.dtype.name] for tensor in self._graph.inputs if tensor.dtype.name in _FLOATS]
        return kinds[0] if kinds else "float32"

    @property
    def dtype(self) -> str:
        bits = min((_setting(node, "bits", 4) for node in self._packed.values()), default=None)
        return f"onnx-int{bits}" if bits else self._computed

    def precision(self, dtype: str) -> Precision:
        level = max((_setting(node, "accuracy_level") for node in self._packed.values()), default=0)
        block = max((_setting(node, "block_size") for node in self._packed.values()), default=0)
        inputs = "int8/256" if level == 4 and block > 32 else _ROUNDS_TO.get(level, self._computed)
        return Precision(self._computed, inputs, self._computed)

    def facts(self) -> Facts:
        stated = {name: Fact(self._config[key], key) for name, key in _FACTS.items() if key in self._config}
        ends = self._config.get("eos_token_id")
        stated[facts.END_TOKENS] = Fact(frozenset(ends if isinstance(ends, list) else [ends]), "eos_token_id")
        return stated | {facts.KIND: facts.kind("encoder" in self._config, "genai_config.json")}

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        base = super().weights(original, dtype)
        if original is None or not (self._packed or any(node.op_type in _UNREAD for node in self._graph)):
            return base

        def packed() -> dict[str, Callable[[], Floats]]:
            return {
                name: partial(place.read, self._values, base, name)
                for name, place in self._places(base).items()
                if place.name in self._packed
            }

        return Converted(base, packed)

    def stored_weights(self, original: WeightSource) -> StoredWeights:
        places = self._places(original)
        readers = {name: partial(place.read, self._values, original, name) for name, place in places.items()}
        values = Converted(original, lambda: readers).read

        def grid(name: str) -> Grid | None:
            node = self._packed.get(places[name].name)
            return node and Grid(_setting(node, "bits", 4), _setting(node, "block_size"), symmetric=True)

        left_out = [name for name, _ in original.model.named_parameters() if name not in places]
        return StoredWeights(values, grid, lambda name: places[name].name, left_out=left_out)

    def _places(self, original: WeightSource) -> dict[str, matching.Place]:
        """Where each of the original's parameters is in the graph."""
        model = original.model
        named = {}
        for name, _ in model.named_parameters(remove_duplicate=False):
            in_graph = name.replace("language_model.", "")
            if in_graph in self._shapes:
                named[name] = in_graph
        for node in self._graph:
            if node.op_type == "GatherBlockQuantized" and _name(node.inputs[2]) == _HEAD:  # a tied embedding
                embedding = model.get_input_embeddings().weight
                tied = next(name for name, parameter in model.named_parameters() if parameter is embedding)
                named[tied] = _HEAD
            elif node.op_type in (*_UNREAD, "GatherBlockQuantized"):
                raise NotRun(f"inferdiff cannot read the quantized weights of a {node.op_type} node")
        matrices = {name for name, value in self._floats.items() if ".MatMul." in value.name}
        return matching.places(original, named, self._shapes, {*self._packed, *matrices}, self._values, str(self.path))

    def _values(self, name: str) -> Floats:
        """A tensor's values. Packed ones are read as the definition of ``MatMulNBits`` says, without the runtime."""
        if name in self._floats:
            return np.array(_array(self._floats[name]), np.float32)
        node = self._packed[name]
        rows, columns = self._shapes[name]
        packed, scales, zeros, order = (*node.inputs[1:], None, None)[:4]
        if order is not None:
            raise NotRun(f"{name} has its columns in another order, which inferdiff cannot read")
        bits = _setting(node, "bits", 4)
        steps = _array(scales).astype(np.float32).reshape(rows, -1, 1)
        levels = unpack_bytes(_array(packed).reshape(rows, -1), bits).reshape(rows, steps.shape[1], -1)
        middle: Any = 1 << (bits - 1)
        if zeros is not None:
            middle = _array(zeros).reshape(rows, -1)
            middle = (unpack_bytes(middle, bits) if middle.dtype == np.uint8 else middle)[:, : steps.shape[1], None]
        weight: Floats = ((levels - middle) * steps).reshape(rows, -1)[:, :columns].astype(np.float32)
        return weight


def _name(value: Any) -> str:
    """The name that transformers gives a tensor of the graph, where the builder has not joined it with others."""
    name = re.sub(r"\.(MatMul|Add)\.(weight|bias).*", r".\2", value.name).replace(".attn.", ".self_attn.")
    return re.sub(r"layers\.\d+\.final_norm_layernorm", "norm", name).replace("_norm.layernorm", "_norm")


def _setting(node: Any, name: str, default: int = 0) -> int:
    return int(node.attributes.get_int(name, default))


def _array(value: Any) -> Any:
    try:
        return value.const_value.numpy()
    except (OSError, ValueError) as error:
        raise UsageError(f"The data of {value.name} is missing or cut off ({first_line(error)}).") from error
