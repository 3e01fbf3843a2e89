"""The requests on which two commands of one server are compared, each meant for another path through the engine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from inferdiff.checks.launch.readings import Asked, Given, Path, Sample
from inferdiff.checks.subject import Subject
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core.calls import ScheduledRequest
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Greedy, Tokens
from inferdiff.core.traffic import Traffic
from inferdiff.inputs import prose
from inferdiff.inputs.corpus import sequences_for
from inferdiff.inputs.effort import longest_in_a_plain_run

_PASSAGES = 8
_STEPS = 16
_STEPS_AFTER_A_LONG_PROMPT = 32
_LONG = (600, 2200)
"""Past the usual micro-batch of 512 tokens, and past the usual batch of 2,048."""
_ROOM_TO_SPARE = 64
_FROM_ONE_FILE = 2200
_CROWD = (120, 20, 70, 45, 9, 33)
"""The lengths of the prompts that are sent at once."""
_JOINING = (20, 90, 40, 560, 9)
"""The lengths of the prompts that are sent in turn. The longest takes more than one micro-batch."""
_STEPS_OF_JOINING = 24
_CACHED = (16, 60, 270)
"""The lengths of a prompt's head, middle and tail. llama-server moves a tail of over 256 tokens within its cache."""
_REPEATED = 40
_STEPS_OF_A_REPEAT = 150
_SHARED = 70
_ENDING = 7
_MOST_SHORT_REQUESTS = 1150


class Material:
    """Natural text as token ids, or noise for a model with a tiny vocabulary."""

    def __init__(self, subject: Subject) -> None:
        self.text = subject.text
        self.inputs = inputs = subject.inputs
        self.traits = cast(Server, subject.engine).info.traits
        profile = subject.options.profile
        self.room = min(inputs.longest, longest_in_a_plain_run(profile)) - _ROOM_TO_SPARE
        """The longest prompt."""
        lengths = (*_LONG, self.room) if profile == "nightly" else _LONG
        self.long_lengths = sorted({min(length, self.room) for length in lengths})

    def code(self, length: int, salt: int) -> Iterator[Tokens]:
        """Independent stretches of source code, without end. Another ``salt`` gives others."""
        return self.any_length(max(2, min(length, self.room)), salt)

    def any_length(self, length: int, salt: int) -> Iterator[Tokens]:
        """As ``code``, but it may be longer than ``room``."""
        seed = 100 * self.inputs.seed + salt
        parts = sequences_for(self.text, self.inputs.vocabulary, min(length, _FROM_ONE_FILE), seed)
        while True:
            yield tuple(itertools.islice(itertools.chain.from_iterable(parts), length))

    def prose(self, length: int, salt: int) -> Iterator[Tokens]:
        """The starts of passages of plain English."""
        if not self.text.reads_prose or self.inputs.vocabulary <= 1000:
            return self.code(length, salt)
        passages = prose.passages(100 * self.inputs.seed + salt)
        return (tuple(self.text.encode_text(passage)[:length]) for passage in passages)


def natural(tokens: Tokens, scored: int) -> Sample:
    """A stretch of text whose last tokens are scored."""
    scored = min(scored, len(tokens) - 1)
    return Sample(tokens[:-scored], tokens[-scored:])


def text(material: Material) -> Path:
    passages = itertools.islice(material.prose(2 * _STEPS, salt=1), _PASSAGES)
    return Given("On short passages of text", [natural(tokens, _STEPS) for tokens in passages])


def long(material: Material) -> Path:
    lengths = material.long_lengths
    texts = [next(material.code(length, salt=10 + index)) for index, length in enumerate(lengths)]
    what = f"After {' and '.join(f'{length:,}' for length in lengths)} tokens"
    return Given(what, [natural(tokens, _STEPS_AFTER_A_LONG_PROMPT) for tokens in texts])


def decoding(material: Material) -> Path:
    prompts = list(itertools.islice(material.prose(20, salt=2), _PASSAGES))
    if material.traits.scores_prompts:  # such a server does not decode when it scores a long text
        prompts.append(next(material.code(_LONG[-1], salt=3)))
    return Asked("In greedy decoding", prompts, _STEPS, _one_by_one)


def repeating(material: Material) -> Path:
    """Long replies to prompts that repeat themselves, so that speculative decoding makes drafts that are accepted."""
    starts = itertools.islice(material.prose(min(_REPEATED, material.room // 4), salt=12), 2)
    prompts = [(*start, *start[1:], *start[1:]) for start in starts]
    return Asked("In a long reply", prompts, min(_STEPS_OF_A_REPEAT, material.room // 4), _one_by_one)


def load(material: Material) -> Path:
    texts = material.code(max(_CROWD), salt=4)
    prompts = [next(texts)[:length] for length in _CROWD]
    return Asked("With requests that overlap", prompts, _STEPS, _at_once, _one_by_one, is_a_race=True)


def joining(material: Material) -> Path:
    """Prompts arrive while others decode, so that one batch has both kinds of token."""
    prompts = [next(material.code(length, salt=20 + index)) for index, length in enumerate(_JOINING)]
    return Asked("With requests that join others", prompts, _STEPS_OF_JOINING, _in_turn, _one_by_one, is_a_race=True)


def cache(material: Material) -> Path:
    """A prompt is sent again without its middle, and then three times cut short, so that the cache is rolled back."""
    whole = next(material.code(sum(_CACHED), salt=5))
    head_length, middle_length, _ = (length * len(whole) // sum(_CACHED) for length in _CACHED)
    cut = (*whole[:head_length], *whole[head_length + middle_length :])
    ending = next(material.code(_ENDING, salt=6))[-2:]
    shortened = [(*cut[: len(cut) * percent // 100], *ending) for percent in (95, 70, 48)]

    def after_the_whole(server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
        _, *replies = server.reuse((), [whole, *prompts], Greedy(steps))
        return replies

    return Asked("With prompts from the cache", [cut, *shortened], _STEPS, after_the_whole, _one_by_one)


def shared(material: Material) -> Path:
    """Requests with two prefixes come at once, so that they share cached tokens, and push each other's out."""
    first, second = itertools.islice(material.code(_SHARED, salt=7), 2)
    endings = material.code(_ENDING, salt=8)
    prompts = [(*prefix, *next(endings)) for prefix in (first, first, second, second, first, second)]
    return Asked(
        "With requests that share a prefix", prompts, _STEPS // 2, _sharing_a_cache, _one_by_one, is_a_race=True
    )


PATHS: dict[str, Callable[[Material], Path]] = {
    make.__name__: make for make in (text, long, decoding, repeating, load, joining, cache, shared)
}


def most_traffic(size: Sizes, runs: int) -> Traffic:
    """What reading every path from so many commands sends. Each position may take a request with its whole prompt."""
    longest = longest_in_a_plain_run(size.profile) if size.profile == "nightly" else _LONG[-1]
    on_short_paths = at_most(runs * _MOST_SHORT_REQUESTS, tokens=sum(_CACHED) // 2)
    return on_short_paths + at_most(runs * 3 * _STEPS_AFTER_A_LONG_PROMPT, tokens=size.within_context(longest))


def _one_by_one(server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
    replies: list[Reply | None] = []
    for prompt in prompts:
        try:
            replies += server.generate([prompt], Greedy(steps))
        except NoOutput:
            replies.append(None)
    return replies


def _at_once(server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
    return server.crowd(prompts, Greedy(steps))


def _in_turn(server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
    return server.stagger(prompts, Greedy(steps))


def _sharing_a_cache(server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
    replies = server.schedule([ScheduledRequest(prompt, steps) for prompt in prompts]).replies
    if not any(replies):
        raise NotRun("no request got an output")
    return replies
