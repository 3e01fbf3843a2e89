"""``quant_method: compressed-tensors``, as llm-compressor writes it. That library unpacks each tensor."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid

_PARTS = re.compile(r"\.((weight|input|output|[qkv])_(scale|global_scale|zero_point)|weight_(shape|g_idx))$")
_MANTISSAS = {8: 3, 4: 1}
_LARGEST_FLOAT8 = 448.0
_LARGEST_FLOAT4 = 6.0


class Compressed(Reader):
    library = "compressed_tensors"
    may_move_scales = True
    by_rows = ("", "_packed", "_scale", "_zero_point")

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(name, folder, settings)
        from compressed_tensors.quantization import QuantizationConfig

        is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        if settings.get("transform_config") or is_sparse:
            raise UsageError(f"{name} has rotated or sparse weights, which inferdiff cannot read.")
        try:
            config = QuantizationConfig.model_validate(settings)
        except ValueError as error:
            raise UsageError(f"Cannot read the quantization_config of {name} ({first_line(error)}).") from error
        self._format = config.format
        self._schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
        inputs = [scheme.input_activations for scheme in self._schemes if scheme.input_activations]
        for spec in (*inputs, *(scheme.weights for scheme in self._schemes)):
            if spec.type != "int" and (spec.type != "float" or spec.num_bits not in _MANTISSAS):
                raise UsageError(f"{name} has {spec.num_bits}-bit {spec.type} values, which inferdiff cannot judge.")
        self.activations = _format_of(min(inputs, key=lambda spec: (spec.num_bits, spec.type))) if inputs else None
        self.cache = config.kv_cache_scheme and _format_of(config.kv_cache_scheme)

    def name_of(self, key: str) -> str | None:
        return None if _PARTS.search(key) else key.removesuffix("_packed")

    def grid(self, name: str) -> Grid | None:
        if f"{name}_scale" not in self.files:
            return None
        weights = self._scheme(name).weights
        group = weights.group_size or (-1 if weights.strategy == "channel" else 0)
        mantissa = _MANTISSAS[weights.num_bits] if weights.type == "float" else 0
        return Grid(weights.num_bits, group, weights.symmetric, mantissa, weights.scale_dtype == torch.uint8)

    def block_rows(self, name: str) -> int | None:
        if f"{name}_packed" in self.files and f"{name}_zero_point" in self.files:  # which are packed along the rows
            return None
        return int((self._scheme(name).weights.block_structure or [1])[0])

    def dequantized_shape(self, name: str) -> tuple[int, ...]:
        if f"{name}_packed" not in self.files:
            return self.shape_of(name)
        rows, words = self.shape_of(f"{name}_packed")
        if f"{name}_shape" in self.files:
            return rows, int(self.tensor(f"{name}_shape")[-1])
        return rows, 2 * words  # floats of 4 bits

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        from compressed_tensors.compressors import BaseCompressor

        scheme = self._scheme(name)
        owner = name.removesuffix("weight")
        parts = {key.removeprefix(owner): read(key) for key in self.keys_of(name)}
        if "weight_shape" in parts and "weight_packed" in parts:
            parts["weight_shape"] = torch.tensor([len(parts["weight_packed"]), int(parts["weight_shape"][-1])])
        if parts["weight_scale"].itemsize > 1:  # the library computes in the dtype of the scales
            parts["weight_scale"] = parts["weight_scale"].float()
        compressor = BaseCompressor.get_value_from_registry(scheme.format or self._format)
        weight: torch.Tensor = compressor.decompress(parts, scheme)["weight"]
        return weight

    def input_limit(self, name: str) -> float:
        inputs = self._scheme(name).input_activations
        if inputs is None:
            return 0.0
        owner = name.removesuffix("weight")
        global_scale = f"{owner}input_global_scale"
        scale = f"{owner}input_scale"
        if global_scale in self.files:
            return _LARGEST_FLOAT8 * _LARGEST_FLOAT4 / float(self.tensor(global_scale).min())
        if inputs.dynamic or scale not in self.files:
            return torch.inf
        magnitude_bits = inputs.num_bits - 1 if inputs.symmetric else inputs.num_bits
        steps = _LARGEST_FLOAT8 if inputs.type == "float" else 2**magnitude_bits - 1
        return float(self.tensor(scale).max() * steps)

    def _scheme(self, name: str) -> Any:
        """The scheme of a tensor. A target that names its module comes before one that names the module's class."""
        from compressed_tensors.utils.match import match_name

        owner = name.removesuffix(".weight")
        for scheme in self._schemes:
            if any(match_name(owner, target) for target in scheme.targets):
                return scheme
        module_class = "Embedding" if "embed" in name else "Linear"
        for scheme in self._schemes:
            if module_class in scheme.targets:
                return scheme
        return self._schemes[0]


def _format_of(values: Any) -> str:
    """The format of ``Precision`` that stands for one of the library's ``QuantizationArgs``."""
    if values.type == "float":
        return "float8/row" if values.num_bits == 8 else f"float4/{16 if values.group_size == 16 else 32}"
    if values.num_bits < 8:
        return "int4/row"
    return "int8/tensor" if values.strategy == "tensor" else "int8/row"
