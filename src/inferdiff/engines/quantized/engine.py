"""A quantized checkpoint, loaded by transformers as a user would load it."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.failures import out_of_memory
from inferdiff.core.trace import Decoding, Precision
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.engines.transformers.failures import engine_call
from inferdiff.engines.transformers.passes import Passes
from inferdiff.models.classes import auto_class, config_in
from inferdiff.models.remote_code import is_trusted

_UNPACKED = "transformers dequantized the weights as it loaded them, so no quantized kernel ran."


class QuantizedEngine(TransformersEngine):
    def __init__(self, folder: Path, device: str, precision: Precision) -> None:
        """``precision`` is what the checkpoint asks for."""
        with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors draws four progress bars
            self._load(folder, device, precision)

    def _load(self, folder: Path, device: str, precision: Precision) -> None:
        options = releases.loading_arguments(getattr(torch, precision.weights), {})
        options |= {"device_map": device, "trust_remote_code": is_trusted()}
        try:
            model = auto_class(config_in(folder)).from_pretrained(folder, **options).eval().requires_grad_(False)
        except Exception as error:
            cause = "the device ran out of memory" if out_of_memory(error) else first_line(error)
            raise NotRun(f"the engine cannot load this checkpoint: {cause}") from error
        self._layers = _quantized_layers(model)
        # Some libraries unpack their weights in the first pass, which later calls must not undo.
        with torch.no_grad(), engine_call("The first pass"):
            ids = torch.tensor([[3, 4]], device=model.device)
            model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        self._adopt(model, precision.weights)
        if self._layers:
            self.precision = precision
        else:
            self.info = replace(self.info, caveat=_UNPACKED)

    @contextlib.contextmanager
    def _call(self, passes: Passes, settings: Decoding) -> Iterator[set[str]]:
        with super()._call(passes, settings) as path:
            yield path | self._layers


def _quantized_layers(model: Any) -> set[str]:
    """What in the loaded model shows that it runs quantized."""
    kinds = {type(part) for part in (*model.modules(), *model.parameters())}
    makers = ("bitsandbytes", "torchao", "transformers.integrations.finegrained", "transformers.integrations.mxfp4")
    names = {kind.__name__ for kind in kinds if kind.__module__.startswith(makers)}
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        names.add("compressed-tensors' simulated rounding")
    return names
