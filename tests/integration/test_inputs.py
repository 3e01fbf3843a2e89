"""The user's prompts all run, and drawn inputs reach the cases that they exist for."""

import pytest
from hypothesis import find

from helpers import result_of, results_of, session_of
from inferdiff.core.options import Options
from inferdiff.core.target import Target
from inferdiff.inputs import draws
from inferdiff.runner.loader import Loader
from inferdiff.runner.plan import plan


def test_every_prompt_of_the_user_runs_in_every_dtype(tmp_path):
    prompts = [f"prompt number {number}" for number in range(5)]
    (tmp_path / "mine.txt").write_text("\n".join(prompts))
    for result in session_of("tiny:llama", "prompts_match", prompts=tmp_path / "mine.txt", dtypes=()).summary.results:
        assert [generation["prompt"] for generation in result.generations] == prompts


def test_a_prompt_past_the_context_is_refused(tiny_folder, tmp_path):
    (tmp_path / "mine.txt").write_text("short\n" + "x" * 100)
    session = session_of(tiny_folder(max_position_embeddings=64), prompts=tmp_path / "mine.txt")
    assert "line 2 is 100 tokens long" in session.error


def test_a_short_context_is_never_overrun(tiny_folder):
    results = results_of(tiny_folder("gpt2", n_positions=40))
    assert {result.verdict for result in results.values()} == {"pass", "not-run"}
    assert results["beam_ladder"].verdict == results["decoding_equals_eager[flash]"].verdict == "pass"


def test_a_model_without_a_tokenizer_is_checked_on_ids(tiny_folder):
    model = tiny_folder()
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert result_of(model, "prompts_match").verdict == "pass"


def test_the_seed_decides_the_cases():
    def drawn(seed):
        return [each["prompt"] for each in result_of("tiny:llama", "padded_batch", seed=seed).generations]

    assert drawn(1) == drawn(1) != drawn(2)


def test_the_ladder_logs_each_width():
    ladder = result_of("tiny:t5", "beam_ladder").generations
    assert [rung["width"] for rung in ladder] == [1, 5, 100]
    assert all(rung["score"] < 0 and "flags" in rung["repetition"] for rung in ladder)


@pytest.fixture(scope="module")
def inputs():
    loader = Loader(options := Options(models=["tiny:llama"], profile="nightly"))
    [pairing] = plan(options)
    yield loader.load(Target("tiny:llama", "transformers", "cpu", "float32"), pairing, {}, runs_weights=True).inputs
    loader.close()


@pytest.mark.parametrize(
    ("draw", "wanted"),
    [
        (draws.prompts(), lambda prompt: len(prompt) == 1),
        (draws.prompts(), lambda prompt: len(prompt) > 64),
        (draws.batches(2), lambda batch: len(batch) >= 6 and len(batch[-1]) < len(batch[0])),
        (draws.around_blocks(), lambda tokens: len(tokens) == 127),
        (draws.around_blocks(), lambda tokens: len(tokens) == 128),
        (draws.around_blocks(), lambda tokens: len(tokens) == 129),
        (draws.before_blocks(), lambda prompt: 512 - 24 < len(prompt) < 512),
        (draws.widths(), lambda width: width > 8),
    ],
)
def test_strategies_reach_their_cases(draw, wanted, inputs):
    assert wanted(find(draw.strategy(inputs), wanted))
