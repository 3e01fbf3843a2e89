"""Work that is spared gives the same answers."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from helpers import session_of
from inferdiff.core.errors import UsageError
from inferdiff.core.trace import Forced, Precision, Trace
from inferdiff.engines.transformers import constraining
from inferdiff.inputs.encoding import encode
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.judge.floor import distance, log_softmax
from inferdiff.models.files import ModelFiles
from inferdiff.reference import truth
from inferdiff.reference.truth import TransformersReference


def forced(prompt, tokens=(50, 51)):
    return Trace(prompt, tokens, Forced(len(tokens)), Precision.plain("float32"))


def test_outputs_that_differ_in_their_last_token_share_a_row(tiny_folder):
    model, rows = TransformersReference(tiny_folder(), "cpu", "float32"), []
    outputs = [(20, 21, 22), (20,), (20, 30, 22), (20, 21, 23), (21,)]
    alone = [log_softmax(model.rescore(forced((9, 8), each)).truth)[range(len(each)), each].sum() for each in outputs]
    model.truth.register_forward_hook(lambda module, args, output: rows.append(len(output.logits)))
    assert model.totals((9, 8), outputs, Forced(3)) == pytest.approx(alone, abs=1e-10)
    assert rows == [1, 2]


@pytest.mark.parametrize(("room", "kept"), [(10**9, 8), (0, 4)])
def test_remembered_rescorings_are_bounded_in_number_and_size(room, kept, tiny_folder, monkeypatch):
    monkeypatch.setattr(truth, "_KEPT_BYTES", room)
    monkeypatch.setattr(truth, "_MOST_KEPT", 8)
    model = TransformersReference(tiny_folder(), "cpu", "float32")
    first = {token: model.rescore(forced((token,))) for token in range(10, 20)}
    assert sum(model.rescore(forced((token,))) is first[token] for token in reversed(first)) == kept


def test_a_masked_entry_leaves_the_distance_of_the_others_as_it_is():
    logits, truth = np.random.default_rng(0).normal(size=(2, 3, 50))
    masked = (np.pad(rows, ((0, 0), (0, 1)), constant_values=-np.inf) for rows in (logits, truth))
    np.testing.assert_allclose(distance(*masked), distance(logits, truth), rtol=1e-12)


def test_a_kernel_that_was_imported_to_run_eagerly_is_compiled_for_a_later_call(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda: options)
    with mock.patch.object(torch, "compile", constraining._compile_when_wanted):
        kernel = torch.compile(dynamic=True)(lambda: "eager")
        assert kernel() == "eager"
    assert kernel() == {"dynamic": True}


def test_a_prompt_past_the_context_is_refused_before_the_weights_are_fetched(tiny_folder, tmp_path):
    (tmp_path / "mine.txt").write_text("x" * 54 + "\n" + "x" * 55)
    with mock.patch.object(ModelFiles, "fetch_weights", side_effect=UsageError("fetched")):
        session = session_of(tiny_folder(max_position_embeddings=64), prompts=tmp_path / "mine.txt")
    assert "line 2 is 55 tokens long" in session.error


def test_a_huge_prompt_is_refused_by_its_head_unless_that_may_fit():
    words = SimpleNamespace(encode=lambda text: [1] * len(text.split()))
    with pytest.raises(UsageError, match="is over 50,000 tokens long"):
        encode(words, PromptEntry.of("a " * 10**6, "here"), 64, 54)
    assert encode(words, PromptEntry.of("a" + " " * 10**6 + "b", "here"), 64, 54) == [1, 1]
