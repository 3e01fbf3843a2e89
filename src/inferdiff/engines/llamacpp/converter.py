"""Run llama.cpp's own ``convert_hf_to_gguf.py`` as a program. It needs torch, so inferdiff's interpreter runs it."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path

from inferdiff.core.errors import NotRun
from inferdiff.core.processes.child import Child
from inferdiff.engines.llamacpp import converter_input
from inferdiff.engines.plugin import CONVERSION_TIMEOUT
from inferdiff.models.classes import config_in
from inferdiff.models.gguf.vocabulary import copy_with_vocabulary

SCRIPT = "convert_hf_to_gguf.py"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_NO_DRAFT_LAYERS = "--no-mtp"
"""Without it, the converter asserts that a model such as Qwen3.5 has draft layers, which transformers does not save."""
_UNKNOWN_ARCHITECTURE = re.compile(r"Model (\w+) is not supported")


class Converter:
    def __init__(self, script: Path) -> None:
        self._script = script.resolve()  # it finds its other parts beside itself
        self.sources = [self._script, *sorted(self._script.parent.glob("conversion/*.py"))]
        """The files that decide what it writes."""

    def convert(self, original: Path, target: Path, dtype: str) -> None:
        """Write the GGUF file. If the converter refuses the model's tokenizer, inferdiff writes the vocabulary."""
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            folder = Path(scratch, "model")
            converter_input.prepare(original, folder)
            if not converter_input.lacks_merges(folder) and self._try(folder, target, dtype) is None:
                return
            size = config_in(original).get_text_config(decoder=True).vocab_size
            converter_input.replace_tokenizer(folder, size)
            weights = Path(scratch, "weights.gguf")
            if error := self._try(folder, weights, dtype):
                raise NotRun(f"llama.cpp's converter fails on this model: {error}")
            copy_with_vocabulary(weights, target, original, size)

    def _try(self, folder: Path, target: Path, dtype: str) -> str | None:
        """The converter's error, if it fails. Raises ``NotRun`` for one that no other tokenizer would mend."""
        arguments = [str(folder), "--outfile", str(target), "--outtype", _TYPES[dtype], "--model-name", "model"]
        error = run(self._script, arguments)
        if error and error.rstrip(": ") == "AssertionError" and _NO_DRAFT_LAYERS in self._script.read_text("utf-8"):
            error = error if run(self._script, [*arguments, _NO_DRAFT_LAYERS]) else None
        if error and (unknown := _UNKNOWN_ARCHITECTURE.search(error)):
            raise NotRun(f"this release of llama.cpp's converter does not know the architecture {unknown[1]}")
        if error and error.startswith(("ModuleNotFoundError", "ImportError")):
            raise NotRun(f"{self._script} lacks a package ({error}): pip install sentencepiece mistral-common")
        return error


def run(script: Path, arguments: list[str]) -> str | None:
    """Run the script to its end, and return its error if it fails."""
    with Child.start([sys.executable, script, *arguments]) as child:
        ended = child.wait(CONVERSION_TIMEOUT)
        if ended is None:
            raise NotRun(f"{script} did not finish within {CONVERSION_TIMEOUT:g} seconds")
        if ended.code == 0:
            return None
        if ended.signal_name:
            raise NotRun(f"{script} {ended}")
        raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", child.output(), re.MULTILINE)
        return raised[-1] if raised else child.last_line() or str(ended)
