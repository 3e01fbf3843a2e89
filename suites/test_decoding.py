"""Every way of decoding gives what a plain pass over the same tokens gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from inferdiff.checks import config, packing
from inferdiff.checks.judge import Judge
from inferdiff.checks.pooled import recorded
from inferdiff.checks.pooled.closer import judge_the_plain_path
from inferdiff.checks.traffic import at_most, of_pooling
from inferdiff.core.calls import Generate, Search
from inferdiff.core.errors import NotRun
from inferdiff.core.interfaces import Engine, ReusingEngine, TakesForms
from inferdiff.core.recorded_scores import HasRecordedScores
from inferdiff.core.results import CACHE
from inferdiff.core.trace import Beam, Greedy, Tokens, Trace
from inferdiff.inputs import draws
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge.search import count_sequences, exhaustive_search, slow_search
from inferdiff.plugin.declarations import (
    compares_output,
    compiles,
    costs,
    float32_only,
    needs,
    one_dtype,
    pools,
    reads,
    sends,
    slow_path,
    variants,
    weightless,
)
from inferdiff.runner.cases import cases

pytestmark = compares_output()

Prompt = list[int]
EarlyStopping = bool | Literal["never"]

long_sequences = slow_path(
    "long", "this profile has no time for long sequences", "--check or --profile nightly runs them"
)
other_form = slow_path("forms", "a sweep leaves out other forms of input", "--check runs them")
searches_tie = float32_only("in 16 bits nearly every step of a search is a tie")


def likely_tokens(traces: Sequence[Trace], count: int) -> Tokens:
    """Tokens that this model does produce. As end tokens they end some sequences early, as a rare one would not."""
    counts = Counter(token for trace in traces for token in trace.tokens[2:])
    return tuple(token for token, _ in counts.most_common(count))


@needs("own_config")
@weightless()
@cases()
def test_config_is_loaded_as_written(judge: Judge) -> None:
    """Exact: the sizes and the RoPE that this release of transformers loads are those that config.json states."""
    config.loaded_as_written(judge.subject.candidate.path, judge.subject.loaded_config, judge.evidence)


@needs("ties")
@one_dtype()
@cases()
def test_tied_weights_are_equal(judge: Judge) -> None:
    """Exact: where config.json ties the output layer to the embedding, no other output layer is stored."""
    config.ties_only_equal_weights(judge.subject.sources.given.path, judge.evidence)


@needs("requests")
@costs(10, rank=20)
@sends(lambda size: at_most(size.effort.draws, tokens=size.short + size.new) + size.each_prompt(1, size.new))
@reads("prompts")
@cases(prompt=draws.natural_prompts())
def test_prompts_match_the_reference(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: greedy decoding of whole prompts scores as the reference does, and loops only where it does."""
    judge.equal_up_to_rounding(engine.generate([prompt], Greedy(inputs.new_tokens, engine.info.end_tokens)))


@needs("requests")
@costs(5, rank=230)
@pools(sequences=16, units_each=4)
@slow_path("pooled", "on a CPU, float32 shows more in less time", "--check or this --dtype alone runs it")
@sends(of_pooling)
@cases()
def test_pooled_scores_have_no_bias(judge: Judge, inputs: Inputs) -> None:
    """Up to rounding: over many positions the error is no larger than the floor, and follows no wrong setting."""
    judge.require_reference()
    judge_the_plain_path(judge)


@needs("requests")
@costs(20, rank=900)
@long_sequences
@sends(lambda size: at_most(1, tokens=size.within_context(size.effort.long_context + 2 * size.new)))
@cases(prompt=draws.copying_prompts())
def test_long_context_matches_the_reference(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: decoding after thousands of tokens, which end by repeating their start, scores as it should."""
    judge.require_reference()
    if keys := engine.info.most_keys:
        judge.evidence.note(f"Past {keys:,} tokens this model picks among its keys, which is not checked.")
    judge.equal_up_to_rounding(engine.generate([prompt], Greedy(2 * inputs.new_tokens)))


@needs("requests")
@costs(40, rank=920)
@long_sequences
@sends(lambda size: at_most(size.effort.searches, tokens=size.short + size.effort.long_output))
@cases(prompt=draws.typical_prompts())
def test_long_output_matches_the_reference(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: the scores are still right after hundreds of steps, as the cache fills page after page."""
    judge.require_reference()
    steps = min(inputs.effort.long_output, inputs.longest - len(prompt))
    judge.equal_up_to_rounding(engine.generate([prompt], Greedy(steps)))


@needs("records")
@cases()
def test_recorded_scores_match_the_reference(engine: HasRecordedScores, judge: Judge) -> None:
    """Up to rounding: recorded log-probabilities are the model's own, at each position and over all of them."""
    recorded.as_the_reference(judge, engine.recorded_scores(), names=judge.subject.options.diagnose != 0)


@needs("one_beam")
@cases(prompt=draws.prompts(), ends=draws.integers(0, 2, fixed=[0, 1]))
def test_one_beam_equals_greedy(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt, ends: int) -> None:
    """Exact: the real beam code at width one picks the tokens that greedy decoding picks."""
    [greedy] = judge.subject.recorder.recent_or_run(Generate.of([prompt], Greedy(inputs.new_tokens)))
    if end_tokens := likely_tokens([greedy], ends):
        [greedy] = engine.generate([prompt], Greedy(inputs.new_tokens, end_tokens))
    # Without early stopping, a beam may rightly go on past an end token in search of a better score.
    [beams] = engine.search([prompt], Beam(inputs.new_tokens, end_tokens, early_stopping=True))
    judge.ranked(beams)
    judge.same_tokens(beams[0], greedy, "greedy decoding")


@needs("beam_search")
@costs(2, rank=120)
@cases(prompts=draws.searched_batches(), width=draws.widths(), length_penalty=draws.length_penalties(fixed=[0.6]))
def test_beam_scores_survive_rescoring(
    engine: Engine, judge: Judge, inputs: Inputs, prompts: list[Prompt], width: int, length_penalty: float
) -> None:
    """Up to rounding: a beam's score is the log-probability of its tokens, unless state did not follow the beam."""
    searches = engine.search(prompts, Beam(inputs.steps_in_batches, width=width, length_penalty=length_penalty))
    with judge.suspecting(
        lambda: engine.generate(prompts, Greedy(inputs.new_tokens)),
        "Greedy decoding is right, so the KV cache or recurrent state is probably not reordered between beams.",
    ):
        judge.beams_survive_rescoring(searches)


@needs("beam_search")
@searches_tie
@costs(7, rank=220)
@cases(
    prompt=draws.prompts(),
    width=draws.widths(),
    ends=draws.integers(0, 3, fixed=[2, 3, 2]),
    length_penalty=draws.length_penalties(fixed=[2.0, 1.0, 0.6]),
    early_stopping=draws.choices(False, True, "never", fixed=[True, "never", False]),
)
def test_beams_equal_slow_search(
    engine: Engine,
    judge: Judge,
    inputs: Inputs,
    prompt: Prompt,
    width: int,
    ends: int,
    length_penalty: float,
    early_stopping: EarlyStopping,
) -> None:
    """Exact: beam search keeps, ends and ranks the beams that a slow search without a cache does."""
    length = min(inputs.new_tokens, inputs.effort.search_length)
    unended = Search.of([prompt], Beam(length, width=width))
    free = judge.subject.recorder.recent_or_run(unended)[0] if ends else ()
    end_tokens = likely_tokens(free, ends)
    settings = Beam(length, end_tokens, width=width, length_penalty=length_penalty, early_stopping=early_stopping)
    [beams] = engine.search([prompt], settings)
    judge.same_beams(beams, slow_search, "a slow search")


@needs("allowed_tokens")
@costs(4, rank=200)
@slow_path("exhaustive", "on a CPU, only float32 gets an exhaustive search", "--check or this --dtype alone runs it")
@cases(
    prompt=draws.prompts(),
    ends=draws.integers(0, 2, fixed=[2]),
    length_penalty=draws.length_penalties(fixed=[2.0]),
    early_stopping=draws.choices(False, True, "never", fixed=[True]),
)
def test_beams_equal_exhaustive_search(
    engine: Engine,
    judge: Judge,
    inputs: Inputs,
    prompt: Prompt,
    ends: int,
    length_penalty: float,
    early_stopping: EarlyStopping,
) -> None:
    """Exact: on a vocabulary of a few tokens, a search with room for every sequence returns every sequence."""
    allowed = tuple(dict.fromkeys(inputs.tokens(64, 0)))[: 2 + ends]
    settings = Beam(
        3,
        allowed[2:],
        width=count_sequences(len(allowed), len(allowed[2:]), 3),
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        allowed=allowed,
    )
    [beams] = engine.search([prompt], settings)
    judge.same_beams(beams, exhaustive_search, "exhaustive search")


@needs("beam_search")
@costs(6, rank=210)
@slow_path("ladder", "on a CPU, only float32 gets 100 beams")
@cases(prompt=draws.ladder_prompts())
def test_beam_ladder(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: scores survive rescoring at 1, 5 and 100 beams. The texts are logged, not ranked."""
    length = min(inputs.effort.ladder_length, inputs.context - len(prompt))
    rungs = [engine.search([prompt], Beam(length, engine.info.end_tokens, width=width))[0] for width in (1, 5, 100)]
    judge.beams_survive_rescoring(rungs)


@variants("kind", "caches")
@costs(1, rank=100)
@cases(prompt=draws.prompts())
def test_cache_equals_no_cache(engine: Engine, judge: Judge, inputs: Inputs, kind: str, prompt: Prompt) -> None:
    """Up to rounding: decoding from this kind of cache gives the scores of a pass without one."""
    judge.evidence.details[CACHE] = kind
    traces = engine.generate([prompt], Greedy(inputs.new_tokens, cache=kind))
    with judge.suspecting(
        lambda: [engine.prefill([*prompt, *traces[0].tokens], inputs.new_tokens, None)],
        "The engine's own pass without a KV cache is right, so the fault is probably in the cache.",
    ):
        judge.equal_up_to_rounding(traces)


@needs("compiled")
@compiles()
@costs(200, rank=950)
@slow_path("compiled", "compiling a model takes a minute on a CPU", "--check or --profile nightly runs it")
@cases(prompt=draws.prompts())
def test_compiled_equals_uncompiled(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: compiled decoding from a static cache changes no score, also in a call that reuses its graphs."""
    judge.builds_on(Generate.of([prompt], Greedy(inputs.new_tokens, cache="static")), "the uncompiled static cache")
    for tokens in (prompt, inputs.prompt(len(prompt), 900)):
        judge.equal_up_to_rounding(engine.generate([tokens], Greedy(inputs.new_tokens, cache="static", compiled=True)))


@needs("batches")
@costs(3, rank=110)
@cases(prompts=draws.tall_batches(), ends=draws.integers(0, 2, fixed=[1]))
def test_padded_batch_equals_alone(
    engine: Engine, judge: Judge, inputs: Inputs, prompts: list[Prompt], ends: int
) -> None:
    """Up to rounding: each row of a padded batch scores as it does alone, also when other rows end early."""
    traces = engine.generate(prompts, Greedy(inputs.steps_in_batches))
    if end_tokens := likely_tokens(traces[:1], ends):
        ended = engine.generate(prompts, Greedy(inputs.steps_in_batches, end_tokens))
        # A row that does not end repeats its tokens, and the reference still holds its pass over those.
        traces = [trace for pair in zip(traces, ended, strict=True) for trace in pair]
    with judge.suspecting(
        lambda: [engine.generate([prompt], Greedy(inputs.new_tokens))[0] for prompt in prompts],
        "Each prompt is right when it runs alone, so padding or another row probably leaks in.",
    ):
        judge.equal_up_to_rounding(traces)


@needs("embeddings")
@one_dtype()
@other_form
@cases(prompts=draws.batches(1))
def test_embeddings_equal_ids(engine: TakesForms, judge: Judge, inputs: Inputs, prompts: list[Prompt]) -> None:
    """Up to rounding: prompts that are given as their embeddings score as their ids do."""
    settings = Greedy(inputs.steps_in_batches)
    judge.builds_on(Generate.of(prompts, settings), "the same batch of ids")
    judge.equal_up_to_rounding(engine.in_form("embeddings", prompts, settings))


@needs("packing")
@one_dtype()
@other_form
@cases(prompts=draws.batches(2))
def test_packed_rows_equal_alone(engine: TakesForms, judge: Judge, inputs: Inputs, prompts: list[Prompt]) -> None:
    """Up to rounding: sequences that are packed into one row, with positions that restart, do not see each other."""
    packing.rows_stay_apart(engine, judge, prompts)


@needs("continuous")
@one_dtype()
@other_form
@cases(prompts=draws.paged_batches())
def test_continuous_batch_equals_alone(engine: TakesForms, judge: Judge, inputs: Inputs, prompts: list[Prompt]) -> None:
    """Up to rounding: under continuous batching with paged attention, each request scores as it does alone."""
    judge.builds_on(Generate.of(prompts[:2][-1:], Greedy(inputs.new_tokens)), "plain decoding")
    judge.equal_up_to_rounding(engine.in_form("continuous", prompts, Greedy(inputs.steps_in_batches)))


@needs("chunked_prefill")
@costs(1, rank=140)
@cases(prompt=draws.prompts(shortest=2), chunk=draws.integers(1, 16, fixed=[4]))
def test_chunked_prefill_equals_whole(engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt, chunk: int) -> None:
    """Up to rounding: a prompt fed in chunks leaves the state that it leaves when fed whole."""
    traces = engine.generate([prompt], Greedy(inputs.new_tokens, chunk=min(chunk, len(prompt) - 1)))
    with judge.suspecting(
        lambda: engine.generate([prompt], Greedy(inputs.new_tokens)),
        "Prefill in one piece is right, so state is probably lost between chunks.",
    ):
        judge.equal_up_to_rounding(traces)


@needs("micro_batches")
@cases(
    prompt=draws.around_blocks(),
    chunk=draws.integers(2, 96, fixed=[24, 96]),
    micro=draws.integers(1, 40, fixed=[5, 32]),
)
def test_micro_batches_equal_whole(
    engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt, chunk: int, micro: int
) -> None:
    """Up to rounding: the sizes of batches, and of the micro-batches within them, change no score."""
    micro = max(1, min(micro, chunk - 1, len(prompt) - 1))
    traces = engine.generate([prompt], Greedy(inputs.new_tokens, chunk=chunk, micro_chunk=micro))
    with judge.suspecting(
        lambda: engine.generate([prompt], Greedy(inputs.new_tokens)),
        "The default batch sizes are right, so state is probably lost between batches or micro-batches.",
    ):
        judge.equal_up_to_rounding(traces)


@needs("prefix_reuse")
@costs(2, rank=170)
@sends(lambda size: at_most(2 * size.cases, tokens=size.short + size.new))
@cases(shared=draws.prompts(), first=draws.integers(1, 12, fixed=[7]), second=draws.integers(1, 12, fixed=[3]))
def test_reused_prefix_equals_fresh(
    engine: ReusingEngine, judge: Judge, inputs: Inputs, shared: Prompt, first: int, second: int
) -> None:
    """Up to rounding: a prompt that starts as the one before scores from the kept cache as it does from scratch."""
    endings = [inputs.tokens(min(length, inputs.prompt_length), at) for length, at in ((first, 300), (second, 500))]
    traces = engine.reuse(shared, endings, Greedy(inputs.new_tokens))
    with judge.suspecting(
        lambda: [engine.generate([trace.prompt], Greedy(inputs.new_tokens))[0] for trace in traces],
        "Each prompt is right with an empty KV cache, so the kept cache is probably stale or misplaced.",
    ):
        judge.equal_up_to_rounding(traces)


@needs("conversation")
@costs(2, rank=180)
@sends(lambda size: at_most(2 * size.cases, tokens=size.short + 2 * size.new))
@cases(prompt=draws.prompts(), reply=draws.integers(0, 12, fixed=[5]))
def test_continued_conversation_equals_fresh(
    engine: Engine, judge: Judge, inputs: Inputs, prompt: Prompt, reply: int
) -> None:
    """Up to rounding: a second turn on the first turn's cache scores as the whole conversation does from scratch."""
    turns = [prompt, inputs.tokens(min(reply, inputs.prompt_length), 300)]
    _, second = engine.converse(turns, Greedy(inputs.new_tokens))
    with judge.suspecting(
        lambda: engine.generate([prompt], Greedy(inputs.new_tokens, prefix=second.settings.prefix)),
        "The same conversation is right with an empty KV cache, so state is probably lost between turns.",
    ):
        judge.equal_up_to_rounding([second])


@variants("draft", "drafts")
@costs(2, rank=190)
@cases(prompt=draws.prompts(), draft_tokens=draws.integers(1, 6, fixed=[3]))
def test_speculative_equals_greedy(
    engine: Engine,
    judge: Judge,
    inputs: Inputs,
    draft: Literal["assistant", "lookup"],
    prompt: Prompt,
    draft_tokens: int,
) -> None:
    """Exact: drafts from an assistant model, or looked up in the prompt, change no token."""
    # Lookup needs the output to have begun with a repeat.
    phrase = inputs.tokens(min(5, inputs.prompt_length), 400)
    prefix = (*phrase, *phrase[:2]) if draft == "lookup" else ()
    settings = Greedy(inputs.new_tokens, prefix=prefix, draft=draft, draft_tokens=draft_tokens)
    [drafted] = engine.generate([prompt], settings)
    [greedy] = judge.subject.recorder.recent_or_run(Generate.of([prompt], Greedy(inputs.new_tokens, prefix=prefix)))
    with judge.suspecting(
        lambda: [greedy], "Plain greedy decoding is right, so state is probably not rolled back after a draft."
    ):
        judge.same_tokens(drafted, greedy, "greedy decoding")


@needs("rope_switch")
@cases()
def test_rope_switch(engine: Engine, judge: Judge, inputs: Inputs) -> None:
    """Up to rounding: decoding is right on each side of the length at which RoPE changes its frequencies.

    A cache that crosses that length holds keys of both kinds, which no single pass reproduces. That is by design, so
    its effect is measured and noted.
    """
    assert engine.info.rope_switch is not None
    length = engine.info.rope_switch.length
    steps = inputs.effort.new_tokens
    if length + 2 * steps > inputs.context:
        raise NotRun(f"the context ends at the RoPE switch of {length:,} tokens")
    if length > max(inputs.effort.block_sizes + inputs.effort.long_prompts):
        raise NotRun(f"the RoPE switch at {length:,} tokens is beyond the lengths of this profile")
    [crossing] = engine.generate([inputs.prompt(max(1, length - steps))], Greedy(2 * steps))
    beyond = inputs.prompt(length + steps)
    judge.equal_up_to_rounding(
        [crossing, engine.prefill(beyond, steps, None), *engine.generate([beyond], Greedy(steps))]
    )
    judge.note_crossing(crossing)
