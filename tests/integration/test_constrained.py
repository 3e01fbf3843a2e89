"""The real Outlines, healthy and with faults in its mask."""

from importlib import metadata

import pytest
import torch
from outlines.backends import outlines_core as backend

import faults
from helpers import result_of, results_of, verdicts

SATISFIES, MET = "output_satisfies_constraint", "a_met_constraint_changes_nothing"


def in_the_mask(change):
    """``change`` takes the scores before and after the real mask."""

    def faulty(real, processor, rows, scores):
        return change(scores.clone(), real(processor, rows, scores))

    return faults.replacing(backend.OutlinesCoreLogitsProcessor, "_bias_logits_torch", faulty)


def float32_mask(before, after):
    banned = after.isinf()
    before[banned] = torch.full((int(banned.sum()),), -torch.inf, dtype=torch.float32)
    return before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_with_more_tokens_than_its_tokenizer(dtype, tiny_folder):
    results = results_of(tiny_folder("bpe", vocab_size=600), SATISFIES, MET, "[repeated]", dtype=dtype)
    assert list(verdicts(results).values()) == ["pass"] * 5


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("bfloat16", "crashed")])
def test_a_float32_mask_written_into_narrower_logits(dtype, verdict):
    result = result_of("tiny:llama", f"{SATISFIES}[regex]", plant=in_the_mask(float32_mask), dtype=dtype)
    assert result.verdict == verdict
    assert ("Index put requires the source and destination dtypes match" in result.reason) == (verdict == "crashed")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda before, after: after.half().float(), "changes the score of an allowed token"),
        (lambda before, after: torch.cat([after[:, :128], before[:, 128:]], dim=1), "does not have"),
    ],
)
def test_a_mask_that_does_more_or_less(change, said):
    result = result_of("tiny:llama", f"{SATISFIES}[choice]", plant=in_the_mask(change))
    assert (result.verdict, said in result.reason) == ("diverged", True)


def test_a_constraint_that_is_compiled_wrongly():
    plant = faults.replacing(backend, "Index", lambda real, regex, words: real(regex.replace("a-z", "A-Z"), words))
    result = result_of("tiny:llama", f"{SATISFIES}[regex]", plant=plant)
    assert (result.verdict, "does not satisfy" in result.reason) == ("diverged", True)


def test_a_mask_that_bans_a_token_which_the_constraint_allows():
    def change(before, after):
        has_others = after.isfinite().sum(-1, keepdim=True) > 1
        return after.masked_fill(has_others & (after == after.amax(-1, keepdim=True)), -torch.inf)

    results = results_of("tiny:llama", MET, f"{SATISFIES}[choice]", plant=in_the_mask(change))
    assert verdicts(results) == {f"{SATISFIES}[choice]": "pass", MET: "diverged"}
    assert "changes under it" in results[MET].reason


@pytest.mark.skipif(metadata.version("outlines_core") != "0.2.14", reason="a fault of one release")
def test_live_fault_a_choice_that_starts_with_another_cannot_be_reached():
    result = result_of("tiny:llama", "[prefix]")
    assert (result.verdict, "does not let 'no' go on with 'n'" in result.reason) == ("diverged", True)
