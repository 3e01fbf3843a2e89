"""Quantize a GGUF file with llama.cpp's own code."""

from __future__ import annotations

import ctypes
from pathlib import Path

import llama_cpp

from inferdiff.core.errors import NotRun
from inferdiff.engines.llamacpp import log


class Quantizer:
    def quantize(self, source: Path, target: Path, kind: str) -> None:
        log.start()
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
            raise NotRun(f"llama.cpp cannot quantize this model: {log.trouble()}")
