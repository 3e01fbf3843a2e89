"""Run llama.cpp's own ``convert_hf_to_gguf.py``. It needs torch and transformers, so it runs beside inferdiff."""

from __future__ import annotations

import contextlib
import logging
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import CONFIG_MAPPING

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.gguf.vocabulary import write_vocabulary

SCRIPT = "convert_hf_to_gguf.py"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Converter:
    def __init__(self, script: Path) -> None:
        try:
            with mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
                self._main = runpy.run_path(str(script))["main"]
        except Exception as error:
            advice = "pip install sentencepiece mistral-common" if isinstance(error, ImportError) else "try another"
            raise NotRun(f"{script} does not start ({first_line(error)}): {advice}") from error

    def convert(self, folder: Path, target: Path, dtype: str) -> None:
        base = self._main.__globals__["ModelBase"]
        read, write = base.load_hparams, base.write

        def write_with_any_tokenizer(model: Any) -> None:
            own, before = model.set_vocab, model.gguf_writer.kv_data

            def set_vocab() -> None:
                kept = dict(before[0])
                with contextlib.suppress(Exception):  # it knows tokenizers by a hash, and refuses any other
                    own()
                    if before[0]["tokenizer.ggml.model"].value != "gpt2" or "tokenizer.ggml.merges" in before[0]:
                        return
                before[0] = kept
                write_vocabulary(model.gguf_writer, folder, model.hparams["vocab_size"])

            model.set_vocab = set_vocab
            write(model)

        arguments = [str(folder), "--outfile", str(target), "--outtype", _TYPES[dtype], "--model-name", "model"]
        with (
            mock.patch.object(sys, "argv", [SCRIPT, *arguments]),
            mock.patch.object(base, "load_hparams", staticmethod(lambda *given: _as_of_release_4(read(*given)))),
            mock.patch.object(base, "write", write_with_any_tokenizer),
            mock.patch.object(logging, "basicConfig"),
        ):
            try:
                self._main()
            except SystemExit as error:
                raise NotRun("this release of llama.cpp's converter does not know the architecture") from error
            except Exception as error:
                raise NotRun(f"llama.cpp's converter fails on this model: {first_line(error)}") from error


def _as_of_release_4(config: dict[str, Any]) -> dict[str, Any]:
    """Converters from before transformers 5 do not read ``rope_parameters``, and lose the RoPE base without a word."""
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _as_of_release_4(config["text_config"])
    stated = config.get("rope_parameters") or {}
    rope = stated.get("full_attention") or stated
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    older |= {"rotary_pct": rope["partial_rotary_factor"]} if "partial_rotary_factor" in rope else {}
    older |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    kind = config.get("model_type")
    renamed = CONFIG_MAPPING[kind].attribute_map if kind in CONFIG_MAPPING else {}
    return {old: config[new] for old, new in renamed.items() if new in config and "expert" in old} | config | older
