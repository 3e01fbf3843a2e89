"""A GGUF file's vocabulary in llama.cpp. It loads no weights, so a file of any architecture will do."""

from __future__ import annotations

import codecs
import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import TokenizerInfo
from inferdiff.core.trace import Ints
from inferdiff.engines.llamacpp import log


class LlamaCppTokenizer:
    """Calls the C interface: ``Llama.detokenize`` drops each token of more than 32 bytes, which llama.cpp does not."""

    def __init__(self, path: Path) -> None:
        log.start()
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only = True
        model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not model:
            raise UsageError(f"llama.cpp cannot load {path}: {log.trouble()}")
        self._vocabulary = vocabulary = llama_cpp.llama_model_get_vocab(model)
        if not llama_cpp.llama_vocab_type(vocabulary):
            raise NotRun("the file has no vocabulary")
        self._template: bytes | None = llama_cpp.llama_model_chat_template(model, None)
        for_tools = llama_cpp.llama_model_chat_template(model, b"tool_use") or self._template
        size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        bos = llama_cpp.llama_vocab_bos(vocabulary)
        eos = llama_cpp.llama_vocab_eos(vocabulary)
        self.info = TokenizerInfo(
            vocabulary=size,
            bos=bos if 0 <= bos < size else None,
            eos=eos if 0 <= eos < size else None,
            control_ids=tuple(token for token in range(size) if llama_cpp.llama_vocab_is_control(vocabulary, token)),
            has_chat_template=bool(self._template),
            end_tokens=tuple(token for token in range(size) if llama_cpp.llama_vocab_is_eog(vocabulary, token)),
            template_for_tools=for_tools.decode() if for_tools else None,
        )

    def encode(self, texts: Sequence[str], *, framed: bool = False) -> list[Ints]:
        encoded: list[Ints] = []
        for text in texts:
            data = text.encode(errors="replace")

            def write(out: Any, room: int, data: bytes = data) -> Any:
                return llama_cpp.llama_tokenize(self._vocabulary, data, len(data), out, room, framed, True)

            encoded.append(np.frombuffer(_filled(ctypes.c_int32, len(data) + 4, write), np.int32))
        return encoded

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        decoded = []
        for sequence in sequences:
            tokens = (ctypes.c_int32 * len(sequence))(*self._known(sequence))

            def write(out: Any, room: int, tokens: Any = tokens) -> Any:
                return llama_cpp.llama_detokenize(self._vocabulary, tokens, len(tokens), out, room, False, True)

            decoded.append(_filled(ctypes.c_char, 16 * len(tokens) + 16, write).decode(errors="replace"))
        return decoded

    def stream(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        streamed = []
        for sequence in sequences:
            pieces = map(self._piece, self._known(sequence))
            streamed.append("".join(codecs.iterdecode(pieces, "utf-8", "replace")))
        return streamed

    def chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """Takes no tools: llama-cpp-python's formatter would sort and escape their JSON, and llama.cpp does not."""
        assert self._template
        assert not tools
        bos, eos = ("" if token is None else self.stream([[token]])[0] for token in (self.info.bos, self.info.eos))
        with engine_call("Applying the chat template"):
            prompt = Jinja2ChatFormatter(self._template.decode(), eos, bos)(messages=messages).prompt
        return [int(token) for token in self.encode([prompt])[0]]

    def _known(self, sequence: Sequence[int]) -> list[int]:
        """The ids that the vocabulary has. llama.cpp aborts on any other, which shows as missing text if left out."""
        return [token for token in sequence if token < self.info.vocabulary]

    def _piece(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        return _filled(
            ctypes.c_char, 64, lambda out, room: llama_cpp.llama_token_to_piece(vocabulary, token, out, room, 0, True)
        )


def _filled(kind: Any, room: int, write: Callable[[Any, int], int]) -> bytes:
    """What ``write`` puts into a C buffer that is large enough.

    ``write`` returns how many items it wrote or, as a negative number, how many it needs room for.
    """
    out = (kind * room)()
    count = write(out, room)
    return _filled(kind, -count, write) if count < 0 else ctypes.string_at(out, count * ctypes.sizeof(kind))
