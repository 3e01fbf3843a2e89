"""Make the files of other engines, right or with a fault in them, with the engines' own tools where there are any.

Every run of pytest here imports this file, so an optional package is imported by the function that needs it.
"""

import contextlib
import json
import os
import runpy
import shutil
import struct
import sys
from pathlib import Path
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import transformers

from inferdiff.checks.tokenization.samples import corpus
from inferdiff.core.errors import UsageError
from inferdiff.engines.registry import RECIPES
from inferdiff.models.ctranslate2.folder import Ct2Folder
from inferdiff.models.gguf.export import write_gguf
from inferdiff.models.gguf.vocabulary import write_vocabulary
from inferdiff.worker import environments
from inferdiff.worker.client import Worker

WRAP = """
import ctranslate2
real = ctranslate2.{0}

def faulty(self, tokens, *more, **options):
    {1}
    return real(self, tokens, *more, **options)

faulty.__doc__ = real.__doc__
ctranslate2.{0} = faulty
"""
"""Code that plants a line in a method of CTranslate2."""
WITHOUT_VNNI = {"CT2_USE_MKL": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"}
"""Under these variables CTranslate2's int8 overflows on every x86 CPU."""
on_both_kinds_of_cpu = pytest.mark.parametrize(
    "int8_overflows", [None, WITHOUT_VNNI], ids=["steered", "without-vnni"], indirect=True
)
_PACKAGES_OF_CONVERTERS = {}


def worker(name, recipe=None):
    """The interpreter of a pinned environment. In CI, one that cannot be set up fails the test."""
    try:
        return environments.set_up(name, recipe or RECIPES[name])
    except UsageError as error:
        if os.environ.get("INFERDIFF_REQUIRE_ENGINES"):
            raise
        pytest.skip(str(error))


def oldest_llama_cpp():
    """The interpreter of the oldest llama-cpp-python that works. Its server and converter are b6191, with MKL."""
    packages = ("python=3.11", "llama-cpp-python=0.3.16", "llama.cpp=6191=cpu*")
    return worker("llamacpp-oldest", environments.Recipe("llama_cpp", conda=packages))


def int8_overflows(python=sys.executable):
    """Whether CTranslate2 gets a sum of ones wrong, on this CPU and under the present variables. No judge is asked."""
    process = Worker(python, 120)
    try:
        return process.build("inferdiff.engines.ctranslate2.overflow:Overflow").info
    finally:
        process.close()


def from_hub(name, folder, weights=False):
    """A copy of a model's config and tokenizer."""
    patterns = {
        "allow_patterns": ["*.json", "*.txt", "*.model", *["*.safetensors"] * weights],
        "ignore_patterns": ["*/*"],
    }
    source = Path(huggingface_hub.snapshot_download(name, **patterns))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.bin", *["*.safetensors"] * (not weights)))
    return folder


def by_llama_cpp(folder, path, *arguments, python=None):
    """Run llama.cpp's own convert_hf_to_gguf.py: the one beside ``python``, or else the pinned one."""
    script = (python or worker("llamacpp")).with_name("convert_hf_to_gguf.py")
    assert run_in_this_process(script, [str(folder), "--outfile", str(path), *arguments]) is None
    return path


def run_in_this_process(script, arguments):
    """Run the converter like ``converter.run``, but without the seconds that a new process takes to import torch."""
    with (
        _own_packages_of(script),
        mock.patch.multiple(sys, argv=[str(script), *arguments], path=[str(script.parent), *sys.path]),
        mock.patch("logging.basicConfig"),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
    return None


@contextlib.contextmanager
def _own_packages_of(script):
    """The converter brings its own release of gguf, which must not meet the one that inferdiff has imported."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed = take_out()
    sys.modules.update(_PACKAGES_OF_CONVERTERS.get(script, {}))
    try:
        yield
    finally:
        _PACKAGES_OF_CONVERTERS[script] = take_out()
        sys.modules.update(installed)


def gguf_of(folder, path, dtype="float32", *, metadata=None, tensor=None):
    """``metadata`` maps keys to new values, and ``tensor`` is a name and a function of its values."""
    write_header, add_tensor = gguf.GGUFWriter.write_header_to_file, gguf.GGUFWriter.add_tensor

    def edited_header(writer):
        _edit(writer, metadata or {})
        write_header(writer)

    def edited_tensor(writer, name, values, **more):
        add_tensor(writer, name, tensor[1](values.copy()) if tensor and name == tensor[0] else values, **more)

    with mock.patch.multiple(gguf.GGUFWriter, write_header_to_file=edited_header, add_tensor=edited_tensor):
        write_gguf(folder, path, dtype)
    return path


def vocabulary_of(folder, path, **changes):
    """A GGUF file of a byte-level BPE alone. A change is a value of ``tokenizer.ggml.<name>``, or edits it."""
    writer = gguf.GGUFWriter(path, "gpt2")
    write_vocabulary(writer, folder, transformers.AutoConfig.from_pretrained(folder).vocab_size)
    _edit(writer, {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in changes.items()})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def _edit(writer, changes):
    [fields] = writer.kv_data
    for key, change in changes.items():
        if change is None:
            del fields[key]
        elif key not in fields:
            (writer.add_bool if isinstance(change, bool) else writer.add_uint32)(key, change)
        else:
            fields[key].value = change(fields[key].value) if callable(change) else change


def ggml_of(folder, path, model_type="gpt2"):
    """A legacy file with a model's whole vocabulary, as the ggml examples' converters write it, and no tensors."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    to_byte = {char: byte for byte, char in gguf.vocab.bytes_to_unicode().items()}
    entries = {token: bytes(map(to_byte.get, piece)) for piece, token in tokenizer["model"]["vocab"].items()}
    entries |= {added["id"]: added["content"].encode() for added in tokenizer["added_tokens"]}
    context = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    header = [0x67676D6C, len(entries), context, 32, 2, 1, *[16] * (model_type == "gptj"), 0, len(entries)]
    words = (struct.pack("<I", len(entries[token])) + entries[token] for token in range(len(entries)))
    path.write_bytes(struct.pack(f"<{len(header)}i", *header) + b"".join(words))
    return path


def with_whitespace_tokens(folder):
    """Add tokens for runs of spaces and tabs, as CodeGen adds them to GPT-2's vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([" " * size for size in range(31, 1, -1)] + ["\t" * size for size in range(9, 1, -1)])
    tokenizer.save_pretrained(folder)
    transformers.AutoConfig.from_pretrained(folder, vocab_size=len(tokenizer), n_positions=2048).save_pretrained(folder)
    return folder


def sentencepiece_model(folder):
    """The config and tokenizer of a Llama whose SentencePiece BPE was trained on the packaged corpus."""
    import sentencepiece

    folder.mkdir()
    lines = [line for sample in corpus("code") + corpus("text")[:2] for line in sample.text.splitlines()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    transformers.LlamaConfig(vocab_size=800, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    transformers.LlamaTokenizer.from_pretrained(
        folder, legacy=True, add_bos_token=True, add_prefix_space=True
    ).save_pretrained(folder)
    return folder


def ctranslate2_of(folder, path, quantization=None, **changes):
    """Each change is a function of the values of the variables whose names end so, with ``__`` for ``/``."""
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(folder)).convert(str(path), quantization=quantization)
    model, changed = Ct2Folder(path), {}
    for ending, change in changes.items():
        names = [name for name in model.variables if name.endswith(ending.replace("__", "/"))]
        assert names
        changed |= {name: np.asarray(change(model.values(name))) for name in names}
    model.file.write_bytes(model.with_values(changed))
    return path
