"""The tokenizer of a legacy GGML file, in ctransformers, which holds the code of the ggml examples."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from ctransformers import LLM

from inferdiff.core.errors import Crash, UsageError, first_line
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import TokenizerInfo
from inferdiff.core.trace import Ints
from inferdiff.models.ggml import GgmlFile


class LegacyTokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self._llm = llm = LLM(str(path), GgmlFile(path).model_type)
        except RuntimeError as error:
            raise UsageError(f"ctransformers cannot load {path} ({first_line(error)}).") from error
        self.info = TokenizerInfo(llm.vocab_size, llm.bos_token_id, llm.eos_token_id)
        self._tokenize = llm.ctransformers_llm_tokenize
        llm.ctransformers_llm_tokenize = self._guarded

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        return [np.array(self._llm.tokenize(text, None if framed else False), dtype=np.int32) for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        with engine_call("Decoding"):
            return [self._llm.detokenize(list(sequence)) for sequence in sequences]

    def stream(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        streamed = []
        for sequence in sequences:  # its own streaming code, as if the model had generated these tokens
            with mock.patch.object(self._llm, "generate", return_value=iter(sequence)), engine_call("Streaming"):
                streamed.append("".join(self._llm("", max_new_tokens=len(sequence) + 1, stream=True)))
        return streamed

    def _guarded(self, data: bytes, add_bos: bool, out: Any) -> int:
        """Stop a write past the caller's buffer. It would kill the process only later, on some innocent text."""
        roomy = (ctypes.c_int * (len(data) + 1))()
        count: int = self._tokenize(data, add_bos, roomy)
        if count > len(out):
            reason = f"Tokenizing writes {count} ids into room for {len(out)}, which corrupts memory or segfaults."
            raise Crash("crash:overflow", reason)
        ctypes.memmove(out, roomy, count * ctypes.sizeof(ctypes.c_int))
        return count
