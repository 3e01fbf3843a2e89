"""ONNX Runtime GenAI, on what its own builder makes."""

import shutil

import numpy as np
import onnx_ir
import pytest

from helpers import results_of, verdicts
from inferdiff.engines.registry import BUILT_IN
from inferdiff.models.files import resolve
from inferdiff.models.schemes import parse_scheme
from reproducing import replay_command_of, shell_exits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]
RUNTIME, WEIGHTS = "runtime_equals_dequantized", "weights_lose_only_their_bits"
ENGINE, CONVERSATION = "onnxruntime-genai", "continued_conversation_equals_fresh"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    original = tiny_folder("bpe", tie_word_embeddings=True)
    built = BUILT_IN[ENGINE].quantize(resolve(str(original), tmp_path), parse_scheme("onnx-int4"), "cpu", None)
    return shutil.copytree(built.path, tmp_path / "onnx")


def test_float32_is_right_but_for_a_token_that_a_continued_conversation_loses():
    results = results_of("tiny:bpe", "conversion/", "decoding/", engines=[ENGINE], diagnose=0)
    assert results.pop(CONVERSATION).known["id"] == "onnx-append-skips-last-token"
    assert list(verdicts(results).values()) == ["pass"] * 9


def test_a_conversation_is_right_under_the_workaround(python_with):
    code = """
import onnxruntime_genai as genai
append = genai.Generator.append_tokens
def careful(self, ids):
    if self.token_count() and not self.is_done():
        self.get_logits()
    append(self, ids)
genai.Generator.append_tokens = careful
"""
    assert verdicts(results_of("tiny:bpe", CONVERSATION, engines=[ENGINE], python=python_with(code))) == {
        CONVERSATION: "pass"
    }


def test_an_honest_folder_is_loss_and_a_scale_applied_twice_is_a_bug(folder, tmp_path):
    def judged():
        return results_of(
            folder, RUNTIME, WEIGHTS, "loss_on_text", reference=str(folder.with_name("model")), dtype=None, windows=8
        )

    assert list(verdicts(judged()).values()) == ["pass"] * 3
    scales = onnx_ir.load(folder / "model.onnx").graph.initializers["model.layers.1.mlp.up_proj.MatMul.weight_scales"]
    place = scales.const_value
    values = np.memmap(folder / place.location, np.float32, "r+", place.offset, (place.size,))
    honest = values.copy()
    values *= np.abs(values)
    values.flush()
    results = judged()
    assert (results[RUNTIME].verdict, results[WEIGHTS].verdict) == ("pass", "diverged")
    assert results[WEIGHTS].diagnosis["tensor"] == "model.layers.1.mlp.up_proj.weight"
    command = replay_command_of(results[WEIGHTS], tmp_path)
    shell_exits(1, command, has_inferdiff=True)
    values[:] = honest
    values.flush()
    shell_exits(0, command, has_inferdiff=True)


def test_the_builder_takes_a_layer_as_wide_as_the_vocabulary_for_the_output_layer():
    """docs/reference/faults.md has the cause."""
    results = results_of("tiny:llama", "prompts_match", engines=[ENGINE], diagnose=0)
    assert list(verdicts(results).values()) == ["diverged"]
