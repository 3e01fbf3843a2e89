"""``quant_method: quark``, as AMD's Quark exports FP8 and MXFP4."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.models.quantized.scaled import ScaledFloats

_FORMATS = {("fp4", "per_group"): "float4/32"}
_FORMATS |= {("fp8_e4m3", scope): "float8/row" for scope in ("per_tensor", "per_channel")}
"""The formats that can be read, by their dtype and what shares a scale. The coarsest comes first."""


class Quark(ScaledFloats):
    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(name, folder, settings)
        if (settings.get("export") or {}).get("weight_format", "real_quantized") != "real_quantized":
            raise UsageError(f"{name} has Quark's simulated weights. Export it with weight_format real_quantized.")
        if any(algorithm.get("name") in ("rotation", "quarot") for algorithm in settings.get("algo_config") or ()):
            raise UsageError(f"{name} has rotated weights, which inferdiff cannot read.")
        schemes = [settings.get("global_quant_config") or {}]
        for special in ("layer_type_quant_config", "layer_quant_config"):
            schemes += (settings.get(special) or {}).values()
        self._coarsest(schemes, "weight")  # only to refuse a format that cannot be read
        self.activations = self._coarsest(schemes, "input_tensors")
        self.cache = self._coarsest(schemes, "output_tensors")  # those of the keys' and the values' projections

    def _coarsest(self, schemes: list[dict[str, Any]], role: str) -> str | None:
        """The coarsest format of one role, refusing any that cannot be read. A list is several rounds of quantizing."""
        formats = set()
        for spec in filter(None, (scheme.get(role) for scheme in schemes)):
            kind = (spec.get("dtype"), spec.get("qscheme")) if isinstance(spec, dict) else ("several", "stages")
            if kind not in _FORMATS:
                raise UsageError(f"{self.name} has Quark's {kind[0]} {kind[1]}. inferdiff reads its FP8 and MXFP4.")
            formats.add(_FORMATS[kind])
        return next((name for name in _FORMATS.values() if name in formats), None)
