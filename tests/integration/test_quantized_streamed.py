"""The check of a quantized model's weights, and its loss, give under a tight ``--memory`` what they give without."""

from collections import Counter

import pytest
import torch

from helpers import results_of, verdicts
from inferdiff.engines.quantized import compressed
from inferdiff.inputs.corpus import Window
from inferdiff.models import weight_source
from inferdiff.models.checkpoint_source import CheckpointSource, checkpoint_source
from inferdiff.models.files import resolve
from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint
from inferdiff.models.stored_weights import Grid
from inferdiff.reference.matrix_errors import matrix_errors
from inferdiff.reference.original import open_original
from inferdiff.reference.weight_errors import measure_weights
from spoiling import edit_tensors

WEIGHTS, LOSS = "weights_lose_only_their_bits", "loss_on_text"
Q = "model.layers.1.self_attn.q_proj.weight"
TIGHT = 400_000
"""Less than a tiny Llama of eight layers takes in 16 bits."""


def quantized(original, scheme):
    (folder := original.with_name(scheme)).mkdir()
    compressed.write(resolve(str(original), folder), scheme, folder)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """Counts the reads of each checkpoint's tensors, by the folder's name and the tensor's."""
    counts, read = Counter(), CheckpointSource.read

    def counting(self, name, *more, **options):
        counts[self._reader.folder.name, name] += 1
        return read(self, name, *more, **options)

    monkeypatch.setattr(CheckpointSource, "read", counting)
    return counts


def test_both_checks_give_the_same_figures_and_fail_on_a_fault(tiny_folder, reads):
    folder = quantized(original := tiny_folder(num_hidden_layers=8, max_position_embeddings=64), "fp8")
    (text := folder.with_name("text.txt")).write_text(" ".join(str(number**3) for number in range(200)))

    def judged(memory):
        options = {"reference": str(original), "dtype": None, "windows": 8, "diagnose": 0, "budget": {"kl": 0.2}}
        return results_of(folder, WEIGHTS, LOSS, memory=memory, texts=[text], **options)

    roomy = judged(None)
    assert reads["model", Q] == 1
    reads.clear()
    tight = judged(TIGHT)
    assert reads["model", Q] == 2  # once for the weights, and once for all windows
    assert verdicts(tight) == verdicts(roomy) == {WEIGHTS: "pass", LOSS: "pass"}
    assert tight[WEIGHTS].details["layers"] == roomy[WEIGHTS].details["layers"]
    for name, figure in roomy[LOSS].details["loss"]["figures"].items():
        assert tight[LOSS].details["loss"]["figures"][name]["value"] == pytest.approx(figure["value"], rel=1e-3), name

    edit_tensors(folder, lambda tensors: tensors[f"{Q}_scale"].mul_(-4))
    spoilt = judged(TIGHT)
    assert verdicts(spoilt) == {WEIGHTS: "diverged", LOSS: "diverged"}
    assert spoilt[WEIGHTS].diagnosis["tensor"] == Q


def test_a_streamed_original_reads_a_layer_once_for_all_windows_and_once_for_a_token_of_all_prompts(tiny_folder, reads):
    files = resolve(str(folder := tiny_folder(num_hidden_layers=8)), folder)
    loaded, streamed = (open_original(files, "cpu", "float32", cap) for cap in (None, TIGHT))
    assert (loaded.is_streamed, streamed.is_streamed) == (False, True)
    windows = [Window("text", tuple(range(start, start + 40))) for start in range(5, 10)]
    for window in streamed.ready(windows):
        assert streamed.logits(window) == pytest.approx(loaded.logits(window), abs=1e-4)
    before = reads["model", Q]
    assert before == 1
    prompts = [(5, 6, 7), (9, 8), (20, 21, 22, 23)]
    assert streamed.continuations(prompts, 2) == loaded.continuations(prompts, 2)
    assert reads["model", Q] - before == 2


def test_a_wrong_expert_is_found_with_room_for_one_expert(tiny_folder):
    folder = quantized(original := tiny_folder("qwen3_moe"), "w4a16")
    edit_tensors(folder, lambda tensors: tensors["model.layers.2.mlp.experts.5.up_proj.weight_scale"].mul_(2))
    source = checkpoint_source(original)
    stored = QuantizedCheckpoint(resolve(str(folder), folder)).stored_weights(source)
    roomy, tight = (measure_weights(source, stored, "cpu", cap, [*range(5, 100)]).multiples for cap in (10**9, 300_000))
    assert tight == roomy
    assert [name for name in tight if tight[name] > 2] == ["model.layers.2.mlp.experts.gate_up_proj"]


@pytest.mark.parametrize("grid", [None, Grid(4, 8, False), Grid(8, 0, True), Grid(8, 0, True, mantissa=3)])
def test_a_matrix_in_pieces_has_the_errors_of_the_whole(grid, monkeypatch):
    chance = torch.Generator().manual_seed(0)
    true, noise, inputs = (torch.randn(rows, 16, generator=chance) for rows in (50, 50, 7))
    true[40] *= 10
    arguments = true.__getitem__, (true + noise / 100).__getitem__, true.shape, grid, inputs
    whole = matrix_errors(*arguments)
    monkeypatch.setattr(weight_source, "_WEIGHTS_IN_A_PIECE", 16 * 7)
    for of_pieces, of_the_whole in zip(matrix_errors(*arguments), whole, strict=True):
        assert of_pieces == (of_the_whole and pytest.approx(of_the_whole, rel=1e-5))
