"""A server gives one answer, whatever else it is doing, however it sends it, and whatever it has kept."""

from __future__ import annotations

from inferdiff.checks import prompt_scores, schedules, serving
from inferdiff.checks.baseline import as_the_baseline
from inferdiff.checks.itself import paths
from inferdiff.checks.judge import Judge
from inferdiff.checks.schedules import Schedules
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core.listed_scores import Baseline
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy
from inferdiff.inputs import draws
from inferdiff.inputs.tokens import Inputs
from inferdiff.plugin.declarations import compares_output, costs, needs, sends
from inferdiff.runner.cases import cases, run_cases

pytestmark = compares_output()

Prompt = list[int]


def crowd(size: Sizes) -> int:
    """The prompts of all the cases of ``draws.crowds``."""
    return size.effort.rows + 1 + size.effort.draws * size.effort.batch


@needs("serving")
@sends(lambda size: at_most(size.cases, tokens=draws.LONG + 2 * size.new))
@cases(prompt=draws.long_prompts())
def test_long_prompt_matches_the_reference(engine: Server, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: a prompt that is long enough to show a wrong position scores as the reference does."""
    judge.require_reference()
    serving.as_the_reference(judge, engine.generate([prompt], Greedy(2 * inputs.new_tokens)))


@needs("serving")
@costs(5, rank=45)
@sends(lambda size: at_most(5 * crowd(size), tokens=size.short + draws.LONG // 4 + 8 * size.new))
@cases(prompts=draws.crowds())
def test_load_equals_alone(engine: Server, judge: Judge, inputs: Inputs, prompts: list[Prompt]) -> None:
    """Up to rounding: a request scores as it does alone while the server works on others."""
    settings = Greedy(2 * inputs.new_tokens)
    serving.as_alone(
        judge,
        engine.crowd(prompts, settings),
        lambda: engine.generate(prompts, settings),
        "under load",
        "Each prompt agrees alone, so concurrent requests probably leak into each other.",
    )


@needs("serving")
@sends(lambda size: at_most(2 * (min(8, len(size.prompts)) + size.effort.draws), tokens=draws.LONG + 2 * size.new))
@cases(prompt=draws.streamed_prompts())
def test_streamed_equals_whole(engine: Server, judge: Judge, inputs: Inputs, prompt: Prompt) -> None:
    """Up to rounding: a streamed reply has the scores of a whole one, and for the same tokens exactly its text."""
    settings = Greedy(2 * inputs.new_tokens)
    streamed = engine.stream([prompt], settings)
    whole = engine.generate([prompt], settings)
    hint = "The whole reply agrees, so the fault is probably in streaming."
    serving.as_alone(judge, streamed, lambda: whole, "in a stream", hint)
    if not judge.subject.candidate.lacks_reference:
        judge.equal_up_to_rounding(whole)
    serving.same_text(judge, *streamed, *whole)


@needs("serving")
@sends(lambda size: at_most(7 * size.cases, tokens=draws.LONG * 3 // 2 + size.short + size.new))
@cases(shared=draws.long_prompts(), ending=draws.integers(1, 12, fixed=[7]))
def test_cached_prefix_equals_cold(engine: Server, judge: Judge, inputs: Inputs, shared: Prompt, ending: int) -> None:
    """Up to rounding: a long prompt scores as it does cold after its middle is cut, with a new ending, and again."""
    settings = Greedy(inputs.new_tokens)
    first, second = (inputs.tokens(min(ending, inputs.prompt_length), at) for at in (300, 500))
    head, middle, tail = serving.around_a_middle(inputs, shared)
    endings = [[*middle, *tail, *first], [*tail, *first], [*tail, *second], [*tail, *second]]
    _, *cached = engine.reuse(head, endings, settings)
    serving.as_alone(
        judge,
        cached,
        lambda: engine.generate([reply.prompt for reply in cached], settings),
        serving.use_of_the_cache(cached),
        serving.hint_on_the_cache(cached),
    )


@needs("serving")
@sends(lambda size: at_most(2 * (size.cases + 1) * schedules.MOST_REQUESTS, tokens=schedules.LARGEST))
def test_drawn_schedule_equals_alone(judge: Judge) -> None:
    """Up to rounding: a request scores as it does alone among others that share its prefix, come late or hang up."""
    run_cases(judge, Schedules(judge))


@needs("prompt_ranks")
@sends(lambda size: at_most(size.cases, tokens=size.short))
@cases(prompt=draws.prompts(shortest=9))
def test_prompt_logprobs_are_right(judge: Judge, prompt: Prompt) -> None:
    """Up to rounding: each token of a prompt is reported with its own log-probability and rank."""
    prompt_scores.are_the_references(judge, prompt)


@needs("own_scores")
@costs(10)
@sends(lambda size: paths.TRAFFIC_OF_DECODING)
@cases()
def test_decoding_equals_prefill(engine: Server, judge: Judge) -> None:
    """Up to the server's own variation: decoded tokens score as they do when they are sent as a prompt."""
    paths.decoding_as_prefill(judge, engine)


@needs("baseline")
@sends(lambda size: at_most(176, tokens=130))
@cases()
def test_scores_match_the_baseline(engine: Server, judge: Judge, baseline: Baseline) -> None:
    """Up to the baseline's own variation: the same tokens get the scores that another server gives, or once gave."""
    as_the_baseline(judge, engine, baseline)
