"""Which reader a checkpoint's ``quant_method`` needs. It imports none of them until one is asked for."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferdiff.core.errors import UsageError
from inferdiff.models import hub
from inferdiff.models.kinds import Name
from inferdiff.models.packed.layout import quantization_of

if TYPE_CHECKING:
    from inferdiff.models.quantized.reader import Reader

PACKED = ("gptq", "awq")
_READERS = {
    **dict.fromkeys(PACKED, "packed:PackedReader"),
    "fp8": "fp8:Fp8",
    "compressed-tensors": "compressed:Compressed",
    "mxfp4": "mxfp4:Mxfp4",
    "bitsandbytes": "bnb:BitsAndBytes",
    "torchao": "ao:TorchAo",
    "modelopt": "modelopt:ModelOpt",
    "quark": "quark:Quark",
    "auto-round": "auto_round:AutoRound",
}


def method_of(name: Name) -> str | None:
    """The ``quant_method`` of a quantized checkpoint, here or on the hub. ``None`` for any other name."""
    settings = None
    if name.files:
        settings = quantization_of(name.path)
    elif not name.path.exists() and hub.CHECKPOINT.fullmatch(name.text):
        settings = _on_hub(name.text)
    return None if settings is None else _method(settings)


def reader_of(name: str, folder: Path) -> Reader:
    settings = quantization_of(folder) or {}
    method = _method(settings)
    if method not in _READERS:
        raise UsageError(f"{name} is quantized as {method}. inferdiff reads {', '.join(_READERS)} and GGUF.")
    reader: Reader = pkgutil.resolve_name(f"{__package__}.{_READERS[method]}")(name, folder, settings)
    return reader


def _method(settings: dict[str, Any]) -> str:
    """The method of these settings. The earliest checkpoints of GPTQ, bitsandbytes and ModelOpt name none."""
    if "quant_method" in settings:
        return str(settings["quant_method"]).lower().removeprefix("intel/")
    if "load_in_8bit" in settings:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else "gptq"


@functools.cache
def _on_hub(name: str) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):  # fetching the model itself will say what is wrong
        return quantization_of(hub.download(name, ["config.json", "quantize_config.json", "hf_quant_config.json"]))
    return None
