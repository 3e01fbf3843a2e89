"""Faults in the files and runtimes of llama.cpp, CTranslate2 and auto-gptq: tensors, tokenizers and packing."""

import shlex
import sys

import converted
from faults import packing
from faults.entry import BEAM_SCORES, PROMPTS, fault
from inferdiff.engines.registry import maker_of
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme

RUNTIME, CODE = "runtime_equals_dequantized", "ids_match[code]"


def starting_with(code, python, folder):
    """An interpreter that runs some code first, which plants a fault in the real engine of a worker."""
    (folder / "sitecustomize.py").write_text(code)
    wrapper = folder / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(str(python))} "$@"\n')
    wrapper.chmod(0o755)
    return str(wrapper)


def in_engine(engine, model, check, **facts):
    return fault(model, check, staged=True, options={"engines": [engine]}, **facts)


def _gguf(model, scratch, healthy, **changes):
    converted.worker("llamacpp")
    file = converted.gguf_of(resolve(model, scratch).folder, scratch / "model.gguf", **({} if healthy else changes))
    return {"model": file, "reference": model}


def _vocabulary(scratch, healthy, **changes):
    return _gguf("tiny:bpe", scratch, healthy, metadata={f"tokenizer.ggml.{key}": to for key, to in changes.items()})


def _packed(scratch, healthy, *, in_file=None, in_runtime=None):
    converted.worker("gptqmodel")
    files, python = resolve("tiny:bpe", scratch), str(converted.worker("autogptq"))
    folder = maker_of(parsed := parse_scheme("gptq4-g32-act-asym")).quantize(files, parsed, "cpu", None).path
    if in_file and not healthy:
        folder = packing.in_a_copy(folder, scratch / "model", in_file)
    if in_runtime and not healthy:
        python = starting_with(packing.in_the_runtime(in_runtime), python, scratch)
    return {"model": folder, "reference": "tiny:bpe", "python": python}


@in_engine("llamacpp", "llama", PROMPTS)
def converter_leaves_one_key_matrix_unpermuted(scratch, healthy):
    def unpermuted(rows):
        return rows.reshape(2, -1, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)

    return _gguf("tiny:llama", scratch, healthy, tensor=("blk.2.attn_k.weight", unpermuted))


KEEPS_A_TOKEN_TOO_MANY = """
import llama_cpp
generate = llama_cpp.Llama.generate
def faulty(self, tokens, **options):
    shared = self.longest_token_prefix(self._input_ids.tolist(), tokens)
    if 0 < shared < min(self.n_tokens, len(tokens) - 1):
        self.input_ids[shared] = tokens[shared]  # so it keeps one token too many of the prompt before
    return generate(self, tokens, **options)
llama_cpp.Llama.generate = faulty
"""


@in_engine("llamacpp", "llama", "reused_prefix_equals_fresh")
def reused_prefix_is_one_token_too_long(scratch, healthy):
    return {"python": starting_with("" if healthy else KEEPS_A_TOKEN_TOO_MANY, converted.worker("llamacpp"), scratch)}


@in_engine("ctranslate2", "llama", BEAM_SCORES, finding="beam-score")
def length_penalty_is_ignored(scratch, healthy):
    code = """
import ctranslate2, functools
real = ctranslate2.Generator.generate_batch
faulty = lambda *arguments, **options: real(*arguments, **options | {"length_penalty": 1})
ctranslate2.Generator.generate_batch = functools.wraps(real)(faulty)
"""
    return {"python": starting_with("" if healthy else code, sys.executable, scratch)}


@in_engine("llamacpp", "bpe", CODE, finding="ids")
def tokenizer_lacks_its_last_merges(scratch, healthy):
    return _vocabulary(scratch, healthy, merges=lambda merges: merges[:-20])


@in_engine("llamacpp", "bpe", CODE, finding="ids")
def tokenizer_splits_words_as_another_model_does(scratch, healthy):
    return _vocabulary(scratch, healthy, pre="qwen2")


@in_engine("llamacpp", "bpe", "bos_and_eos_match", finding="frame")
def tokenizer_adds_an_end_token(scratch, healthy):
    return _vocabulary(scratch, healthy, add_eos_token=True)


@in_engine("llamacpp", "bpe", "ids_match[special]", finding="ids")
def special_tokens_are_read_as_text(scratch, healthy):
    return _vocabulary(scratch, healthy, token_type=lambda kinds: [1] * len(kinds))


@in_engine("autogptq", "bpe", RUNTIME)
def runtime_reads_zero_points_off_by_one(scratch, healthy):
    return _packed(scratch, healthy, in_runtime=packing.zero_point_off_by_one)


@in_engine("autogptq", "bpe", RUNTIME)
def runtime_ignores_act_order(scratch, healthy):
    return _packed(scratch, healthy, in_runtime=packing.act_order_ignored)


@in_engine("autogptq", "bpe", "weights_lose_only_their_bits", finding="packing")
def file_has_one_layers_scales_wrong(scratch, healthy):
    return _packed(scratch, healthy, in_file=packing.one_layers_scales_wrong)
