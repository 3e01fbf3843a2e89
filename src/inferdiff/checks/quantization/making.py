"""Quantize a model with the real library, once: the result is kept in the cache."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inferdiff.core.errors import NotRun
from inferdiff.engines.hosts import Host
from inferdiff.inputs.corpus import Cutter
from inferdiff.models import conversion
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.models.files import ModelFiles, resolve
from inferdiff.models.gguf.file import open_gguf
from inferdiff.models.schemes import Scheme
from inferdiff.models.text import Text
from inferdiff.models.unpacking import skeleton

if TYPE_CHECKING:
    from inferdiff.checks.sources import Candidate

_CALIBRATION_WINDOWS, _CALIBRATION_LENGTH = 16, 256
_A_DAY = 86_400.0


def quantized(files: ModelFiles, text: Text, scheme: Scheme, device: str, python: str | None) -> Candidate:
    """``python`` is the interpreter that has the scheme's engine, if the user named one."""
    if scheme.method == "int8":
        return Ct2Folder(conversion.to_ctranslate2(files, "int8"))
    host = Host(scheme.engine, python, _A_DAY)

    def make(folder: Path) -> None:
        if scheme.method == "gguf":
            quantizer = host.build("inferdiff.engines.llamacpp.quantizer:Quantizer")
            quantizer.quantize(conversion.to_gguf(files, "float32"), folder / "model.gguf", scheme.name)
            return
        windows = Cutter(files, text, _CALIBRATION_LENGTH).code(None, 0, calibration=True)
        calibration = [window.tokens for window in itertools.islice(windows, _CALIBRATION_WINDOWS)]
        fitted = replace(scheme, group=scheme.group or _largest_group(files))
        quantizer = host.build("inferdiff.engines.packed.gptqmodel:Quantizer")
        quantizer.quantize(files.folder.absolute(), folder, fitted, calibration, device)

    try:
        folder = conversion.derived(files, scheme.name, make)
    finally:
        host.worker.close()
    return open_gguf(folder / "model.gguf") if scheme.method == "gguf" else resolve(str(folder / "model"), folder)


def _largest_group(files: ModelFiles) -> int:
    if files.encoder_decoder:
        raise NotRun("GPTQModel quantizes only decoder-only models")
    widths = {module.in_features for module in skeleton(files.folder).modules() if hasattr(module, "in_features")}
    return next((size for size in (128, 64, 32) if all(width % size == 0 and width > size for width in widths)), 32)
