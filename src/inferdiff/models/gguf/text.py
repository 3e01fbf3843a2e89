"""The text of a GGUF file without llama.cpp, by the tokenizer and the template that the file holds."""

from __future__ import annotations

from pathlib import Path

from transformers import PreTrainedTokenizerFast

from inferdiff.models.text import CheckpointText


class GgufText(CheckpointText):
    """A GGUF file's tokenizer, as transformers rebuilds it.

    It may split a text otherwise than llama.cpp does. That changes no verdict: both sides get its ids.
    """

    def __init__(self, path: Path) -> None:
        # from_pretrained would prefer a tokenizer.json or a template that lies beside the file.
        self._adopt(PreTrainedTokenizerFast(gguf_file=path.name, name_or_path=str(path.parent)))
