"""Whether a model still sees the start of a long context: it must copy a list of words from there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from inferdiff.checks import descriptions
from inferdiff.checks.itself import language
from inferdiff.checks.itself.writing import Writer
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core.calls import ScheduledRequest
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoOutput, NotRun
from inferdiff.core.listed_scores import scores_of
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Greedy
from inferdiff.core.traffic import Traffic
from inferdiff.judge import sense

_WORDS = 16
_GIVEN = 4
"""The tokens of the list that the prompt repeats, so that the model knows what to do."""
_ASKED = 12
_SHORT_FILLER = 16
_ROOM = 2 * _WORDS


def traffic(sizes: Sizes) -> Traffic:
    """A model that copies costs one long request. Finding where another fails costs more, as a diagnosis does."""
    return at_most(1, tokens=sizes.within_context(sizes.effort.long_context + _ROOM)) + language.TRAFFIC


def copies_from_the_start(judge: Judge, server: Server) -> None:
    """A list at the start is copied after a long text, or else that ability fades slowly and does not break off."""
    inputs = judge.subject.inputs
    evidence = judge.evidence
    writer = Writer(judge.subject)
    longest = min(inputs.effort.long_context, inputs.longest - _ROOM)
    task = _Copying(writer, server, language.opening_of_language(judge, writer, server), longest)
    if longest < 2 * task.shortest:
        raise NotRun("the server's context is too short for a list and a text after it")
    reply = task.free_copy()
    if reply and task.is_copied(reply):
        evidence.record(Aspect.TOKENS, Against.SENSE, _ASKED)
        evidence.summary = f"A list is copied from the start of {task.counted(longest):,} tokens."
        return
    reach = sense.reach_of(task.recall, task.shortest, longest)
    if reach is None:
        raise NotRun("the model does not copy a list even in a short context")
    evidence.record(Aspect.TOKENS, Against.SENSE, _ASKED * task.recall.cache_info().currsize)
    if reach.lost is None:
        evidence.summary = f"A list at the start of {task.counted(longest):,} tokens is still recalled."
        return
    kept = task.counted(reach.kept)
    lost = task.counted(reach.lost)
    if not reach.is_abrupt:
        evidence.summary = (
            f"A list is recalled from the start of {kept:,} tokens. Beyond that, recall fades slowly, as a weak or "
            "recurrent model's does. A fault with the same effect would not show."
        )
        return
    finding = Finding(
        "context",
        f"The start of the context is lost from about {lost:,} tokens on. The model recalls a list from the start of "
        f"{kept:,} tokens, and hardly any word of it soon after that.",
    )
    finding.hint = (
        "The fault shows in long, single requests. The server may cut or shift its context, or have a wrong window or "
        "RoPE setting. A model that has a sliding window in every layer does the same by design."
    )
    if reply:
        descriptions.add_output(finding, writer.text, reply, None)
        finding.details["expected"] = writer.text.decode(task.answer)
    raise finding


class _Copying:
    """Prompts of any length, which all have the same list at their start and ask for it again at their end."""

    def __init__(self, writer: Writer, server: Server, opening: Sequence[int], longest: int) -> None:
        heading, words = writer.word_list(_WORDS)
        self._server = server
        self._text = writer.text
        self._longest = longest
        self._start = [*opening, *heading, *words]
        self._end = [*heading, *words[:_GIVEN]]
        self._filler = writer.filler(max(0, longest))
        self._counted: dict[int, int] = {}
        self.answer = words[_GIVEN : _GIVEN + _ASKED]
        self.shortest = len(self._start) + _SHORT_FILLER + len(self._end)
        self.recall = functools.cache(self._recall)

    def free_copy(self) -> Reply | None:
        """What the model writes after the longest prompt, from an empty cache."""
        with contextlib.suppress(NoOutput):
            [reply] = self._server.generate([self._prompt(self._longest)], Greedy(_ASKED))
            self._counted[self._longest] = reply.counted_prompt or self._longest
            return reply
        return None

    def is_copied(self, reply: Reply) -> bool:
        return self._text.decode(reply.tokens).startswith(self._text.decode(self.answer[: _ASKED // 2]))

    def counted(self, length: int) -> int:
        """A prompt's length in the server's own tokens. That of a text-only server is planned in words."""
        return self._counted.get(length, length)

    def _prompt(self, length: int) -> list[int]:
        return [*self._start, *self._filler[: length - len(self._start) - len(self._end)], *self._end]

    def _recall(self, length: int) -> float:
        """The share of the list's tokens that are among the likeliest, each after the right ones before it."""
        prompt = self._prompt(length)
        requests = [ScheduledRequest((*prompt, *self.answer[:given]), 1, waits=True) for given in range(_ASKED)]
        replies = self._server.schedule(requests).replies
        if replies[0] and replies[0].counted_prompt:
            self._counted[length] = replies[0].counted_prompt
        rows = [scores_of(reply)[0] if reply else {} for reply in replies]
        return sense.Foresight().after(self.answer, rows).share
