"""The candidate: ``/v1/completions`` of a running server, on prompts of token ids."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from inferdiff.core.chat import Ask
from inferdiff.core.errors import Breach, Crash, Finding, NoOutput, NotRun, Refused, UsageError
from inferdiff.core.interfaces import EngineInfo, forced_pass
from inferdiff.core.trace import Greedy, Precision, Tokens, Trace
from inferdiff.engines.server import assumptions, consistency, failures, gaps
from inferdiff.engines.server.client import Answer, Client, in_background
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.dialects.llamacpp import LISTED
from inferdiff.engines.server.dialects.openai import TOP
from inferdiff.engines.server.replies import FINISHED, PATH, Completion, Step, WithoutIds, read
from inferdiff.engines.server.served import Served
from inferdiff.judge.exact import first_difference
from inferdiff.models.chat_spec import ChatSpec

T = TypeVar("T")
ANY_VOCABULARY = 1 << 19
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_SAMPLED = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.5}
_BURSTS = (1, 2, 4, 8)
"""Multiples of the length of the output: a fast server needs a longer one before an overlap shows."""
_FROM_THE_CACHE = "prefix from the cache"
MOVED_IN_THE_CACHE = "tokens moved within the cache"
"""The path of a reply for which the server took more from its cache than a prefix."""
_OUTPUT_IN_COMMON = 16
"""Tokens by which a prefix may be longer than an earlier prompt shows, since that one's output is cached too."""
_LONGEST_REASON = 2000
_VARYING = ("prompt", "max_tokens", "cache_salt")
"""Requests that differ only in these fields use the same features."""


@dataclass(frozen=True, eq=False)
class Reply(Trace):
    text: str = ""
    asked_apart: tuple[int, ...] = ()
    """The positions whose scores come from requests of their own."""
    body: dict[str, Any] = field(default_factory=dict)
    """The request."""


@dataclass(frozen=True)
class Planned:
    """One of several requests that are under way together."""

    prompt: Sequence[int]
    new_tokens: int
    delay: float = 0.0
    hang_up: int | None = None
    """After how many pieces of its stream."""
    lora: str | None = None
    streamed: bool = False
    sampled: bool = False
    """It draws its tokens, with a penalty. Its reply is not judged: what counts is what it does to the others."""
    waits: bool = False
    """Whether it and those after it start only when all before it have ended."""


class ServerEngine:
    """Each request starts cold, unless the call is about the cache."""

    _path = PATH

    def __init__(
        self, served: Served, timeout: float, precision: Precision, vocabulary: int | None, caveat: str | None
    ) -> None:
        self.served, self.precision, self.dialect = served, precision, dialect_of(served)
        self.client = Client(served.root, timeout, self.dialect.workarounds)
        self.read_spec: Callable[[], ChatSpec | None] = lambda: None
        """What the model's own files say of its text."""
        self._unreported = served.first_failure
        self._answered = {_features_of(self.dialect.plain(served, [], 0))}
        """The features of the requests that the server has answered. A plain one came before any check."""
        in_blocks = f"{served.kind} caches blocks that are longer than these prompts: the serving suite has longer ones"
        self.info = EngineInfo(
            version=served.release,
            vocabulary=vocabulary or served.vocabulary or ANY_VOCABULARY,
            context=served.context,
            encoder_decoder=False,
            end_tokens=(),
            lacks={} if self.dialect.small_prefixes else dict.fromkeys(("prefix_reuse", "conversation"), in_blocks),
            caveat=caveat,
            truncates=assumptions.truncates(served, precision.weights),
        )

    def stop_at(self, deadline: float | None) -> None:
        """From ``deadline`` on, by ``time.time()``, each request raises ``NoTime``. ``None`` lifts the deadline.

        A request in flight is given up at the deadline. If the server does not survive that, its reply is awaited.
        """
        self.client.stop_at(deadline, may_hang_up=self.dialect.survives_hanging_up)

    def id_of(self, text: str) -> int | None:
        """The token that a reply names by this text, if there is no doubt."""
        if not (spec := self.read_spec()):
            return None
        if self.dialect.decodes_tokens_alone and f" {text}" in spec.by_text and self._loses_a_first_space:
            return None
        return spec.by_text.get(text)

    @functools.cached_property
    def _loses_a_first_space(self) -> bool:
        """A tokenizer that puts a space before a text takes one from the start of whatever it decodes."""
        spec = self.read_spec()
        return spec is not None and spec.decode(spec.encode("a")) != "a"

    def bodies(self, prompts: Sequence[Sequence[int]], settings: Greedy, *, streamed: bool) -> list[dict[str, Any]]:
        return [self._body(prompt, settings, streamed=streamed) for prompt in prompts]

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        """One request after the other."""
        return [self._alone(prompt, settings, "alone") for prompt in prompts]

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        """From vLLM's ``prompt_logprobs``. The last position is that of one generated token."""
        prompt, following, settings = forced_pass(tokens, scored, attention, False)
        body = self._body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}
        found = self._complete(body)
        last = self._reply(tokens, Greedy(1), body, found, "prompt log-probabilities")
        rows = [each[:TOP] for each in (*found.of_the_prompt, found.steps[0].top)]
        if len(rows) != len(tokens) or min(map(len, rows)) < TOP:
            raise NotRun("the server does not list the likeliest tokens at each position of a prompt")
        self._require_known_steps([Step(0, 0.0, row) for row in rows])
        top = np.array(rows[-len(following) :])
        own = [dict(row).get(token) for token, row in zip(tokens[1:], found.of_the_prompt, strict=True)]
        if None in own:
            raise failures.empty("log-probability for a token of its prompt")
        return replace(
            last,
            prompt=prompt,
            tokens=(*following[:-1], last.tokens[0]),
            settings=settings,
            top=(top[..., 0].astype(np.int64), top[..., 1]),
            logprobs=np.array([*own, found.steps[0].logprob][-len(following) :]),
            text="",
        )

    def prompt_scores(self, tokens: Sequence[int]) -> list[list[tuple[int, float, int]]]:
        """At each position but the first: the likeliest tokens and the prompt's own, with their scores and ranks."""
        return self._complete(self._body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}).prompt_ranks

    def stream(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        return [self._alone(prompt, settings, "streamed", streamed=True) for prompt in prompts]

    def crowd(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        """All requests at once. They are streamed, where only the order of their tokens can show an overlap."""
        if self.served.slots == 1:
            raise NotRun("the server has one slot, so requests cannot overlap: start it with --parallel 2 or more")
        streamed = not self.dialect.says_when_busy
        least, room = settings.new_tokens, (self.info.context or 1 << 20) - max(map(len, prompts))
        for multiple in _BURSTS if len(prompts) > 1 else ():
            settings = replace(settings, new_tokens=max(least, min(multiple * least, room)))
            bodies = self.bodies(prompts, settings, streamed=streamed)
            found = _at_once([functools.partial(self._complete, body) for body in bodies])
            if overlapped(found):
                rows = zip(prompts, bodies, found, strict=True)
                return [
                    self._reply(prompt, settings, body, each, "overlapping requests") for prompt, body, each in rows
                ]
        raise NotRun("the requests were not seen to overlap")

    def schedule(self, planned: Sequence[Planned]) -> tuple[list[Reply | None], bool]:
        """The requests share a cache. Also returns whether any overlapped. Those that are not judged give None."""
        salt = secrets.token_hex(16)
        found: list[tuple[dict[str, Any], Completion] | None] = []
        together = False
        for wave in _waves(planned):
            answered = _at_once([functools.partial(self._send, request, salt) for request in wave])
            together |= overlapped([each[1] for each in answered if each])
            found += answered
        replies: list[Reply | None] = []
        for asked, each in zip(planned, found, strict=True):
            path = ("overlapping requests" if together else "alone") + ", with a LoRA adapter" * bool(asked.lora)
            replies.append(None)
            with contextlib.suppress(NoOutput):
                replies[-1] = each and self._reply(asked.prompt, Greedy(asked.new_tokens), *each, path)
        return replies, together

    def cold(self, request: Planned) -> Reply:
        """One request of a schedule by itself: whole, greedy and from an empty cache."""
        settings = Greedy(request.new_tokens)
        body = self._body(request.prompt, settings)
        body |= self.dialect.with_lora(self.served, request.lora) if request.lora else {}
        return self._reply(request.prompt, settings, body, self._complete(body), "alone")

    def _send(self, request: Planned, salt: str) -> tuple[dict[str, Any], Completion] | None:
        streamed = request.streamed or request.hang_up is not None or not self.dialect.says_when_busy
        body = self._body(request.prompt, Greedy(request.new_tokens), streamed=streamed)
        path, size = self._path, self._size(body)
        if request.sampled:
            ask = Ask(body["prompt"], request.new_tokens, _SAMPLED, {"stream": streamed}, top=0)
            path, body = self.dialect.request(self.served, ask)
        body |= {} if self.served.without_ids else self.dialect.sharing(salt)
        body |= self.dialect.with_lora(self.served, request.lora) if request.lora else {}
        time.sleep(request.delay)
        if request.hang_up is not None:
            self.client.abandon(path, body, size, request.hang_up)
        elif not request.sampled:
            return body, self._complete(body)
        elif (answer := self.client.ask(path, body, size)).status >= 400:
            raise self.client.failure(answer.status, answer.words)
        return None

    def lora_name(self, folder: Path) -> str:
        """The server's name for its copy of this adapter."""
        names = self.served.loras
        if (name := names[0] if len(names) == 1 else folder.resolve().name) not in names:
            loaded = f"{', '.join(map(self.client.shown, names))}, and none has the folder's name" if names else "none"
            raise NotRun(f"of LoRA adapters, the server has loaded {loaded}")
        return name

    def with_lora(
        self, folder: Path, prompts: Sequence[Sequence[int]], adapted: Sequence[bool], settings: Greedy
    ) -> list[Reply]:
        """All at once, and only the ``adapted`` ones with the server's copy of the adapter."""
        name = self.lora_name(folder)
        for multiple in _BURSTS:
            length = min(multiple * settings.new_tokens, (self.info.context or 1 << 20) - max(map(len, prompts)))
            rows = zip(prompts, adapted, strict=True)
            replies, together = self.schedule([Planned(each, length, lora=name if has else None) for each, has in rows])
            if together or all(adapted):
                return [reply for reply in replies if reply]
        raise NotRun("the requests were not seen to overlap")

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        salt = secrets.token_hex(16)
        prompts = [(*shared, *ending) for ending in endings]
        bodies = [self._in_a_row(prompt, settings, salt, first=not at) for at, prompt in enumerate(prompts)]
        found = [self._complete(body) for body in bodies]
        if not any(each.cached for each in found[1:]):
            raise self._without_cache(found[-1])
        paths = ["alone", *(_path_of(found[at], prompts[at], prompts[:at]) for at in range(1, len(prompts)))]
        rows = zip(prompts, bodies, found, paths, strict=True)
        return [self._reply(prompt, settings, body, each, path) for prompt, body, each, path in rows]

    def converse(self, turns: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        salt = secrets.token_hex(16)
        replies: list[Reply] = []
        for turn in turns:
            if replies:
                settings = replace(settings, prefix=(*settings.prefix, *replies[-1].tokens, *turn))
            body = self._in_a_row(turns[0], settings, salt, first=not replies)
            found = self._complete(body)
            if replies and not found.cached:
                raise self._without_cache(found)
            replies.append(self._reply(turns[0], settings, body, found, _FROM_THE_CACHE if replies else "alone"))
        return replies

    def _alone(self, prompt: Sequence[int], settings: Greedy, path: str, *, streamed: bool = False) -> Reply:
        body = self._body(prompt, settings, streamed=streamed)
        return self._reply(prompt, settings, body, self._complete(body), path)

    def _body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> dict[str, Any]:
        body = self.dialect.plain(self.served, [*prompt, *settings.prefix], settings.new_tokens)
        body |= self.dialect.cold(ends=bool(settings.end_tokens)) | self.client.workaround_fields(PATH)
        return body | (_STREAMED if streamed else {})

    def _size(self, body: dict[str, Any]) -> int:
        """The tokens of a request's prompt, and as many as it allows for the reply."""
        return len(body["prompt"]) + int(body["max_tokens"])

    def _complete(self, body: dict[str, Any]) -> Completion:
        """Only a request that has a new feature, or is too large, may be refused."""
        features = _features_of(body)
        try:
            answer = self.client.ask(self._path, body, self._size(body))
            found = self._read(answer, streamed=bool(body.get("stream")))
        except Refused as refusal:
            if features in self._answered and not failures.is_for_its_size(refusal):
                raise failures.without_cause(refusal) from None
            raise
        except WithoutIds:  # its first reply had some
            raise failures.empty("token ids") from None
        self._answered.add(features)
        return found

    def _read(self, answer: Answer, *, streamed: bool) -> Completion:
        return read(self.client, answer, streamed=streamed)

    def _in_a_row(self, prompt: Sequence[int], settings: Greedy, salt: str, *, first: bool) -> dict[str, Any]:
        return self._body(prompt, settings) | self.dialect.in_a_row(salt, first=first)

    def _without_cache(self, found: Completion) -> NotRun:
        flag = self.dialect.cache_flag if found.cached is None else None
        return NotRun("the server did not report a use of its cache" + (f": it does so with {flag}" if flag else ""))

    def _reply(
        self, prompt: Sequence[int], settings: Greedy, body: dict[str, Any], found: Completion, path: str
    ) -> Reply:
        if failure := self._unreported:
            self._unreported = None
            raise copy.copy(failure)
        if found.finish not in FINISHED and not self.dialect.lists_all:  # it may have reasons of its own
            raise NotRun(f"the server's reply was cut off ({self.client.shown(found.finish)})")
        steps, whole = found.steps, True
        if self.dialect.skips_fragments:
            within_reason = replace(found, new_tokens=min(found.new_tokens or 0, settings.new_tokens + 1))
            steps, whole = gaps.filled(within_reason, lambda output: self._next_step(body, output))
        if not steps:  # its first reply had some
            raise failures.empty("log-probabilities" if found.text else "text")
        self._require_known_steps(steps)
        for breach in self._breaches(body, found, steps, is_whole=whole):
            if breach.tag not in self.client.reported:
                raise self._finding(breach, path)
        if found.prompt_tokens not in (None, given := len(body["prompt"])):
            raise NotRun(f"the server changed the prompt: it counts {found.prompt_tokens:,} tokens for {given:,}")
        steps = steps[: next((at + 1 for at, step in enumerate(steps) if step.token in settings.end_tokens), None)]
        tokens = tuple(step.token for step in steps)
        if not whole or (found.finish == "stop" and 0 < len(tokens) < settings.new_tokens):
            settings = replace(settings, new_tokens=len(tokens))  # a server has end tokens of its own
        apart = tuple(at for at, step in enumerate(steps) if step.asked_apart)
        counts = (sum(not score < consistency.UNDERFLOW for _, score in step.top[:TOP]) for step in steps)
        top = np.array([step.top[:count] for step in steps]) if (count := min(counts, default=0)) else None
        return Reply(
            tuple(prompt),
            tokens,
            settings,
            self.precision,
            top=None if top is None else (top[..., 0].astype(np.int64), top[..., 1]),
            logprobs=np.array([step.logprob for step in steps]),
            path=path + ", some steps asked apart" * bool(apart),
            text=self.client.key.hidden_in(found.text),
            asked_apart=apart,
            body=body,
        )

    def _breaches(
        self, body: dict[str, Any], found: Completion, steps: Sequence[Step], *, is_whole: bool
    ) -> Iterator[Breach]:
        prompt, max_tokens, spec = body["prompt"], body["max_tokens"], self.read_spec()
        return consistency.breaches(
            consistency.Exchange(prompt, max_tokens, found, steps, is_whole, self.dialect, spec)
        )

    def _finding(self, breach: Breach, path: str) -> Finding:
        sentence = self.client.key.hidden_in(breach.sentence)
        sentence = "".join(filter(str.isprintable, sentence))[:_LONGEST_REASON]
        finding = Finding("reply", Breach(breach.tag, sentence), f"A request on token ids ({path}): ")
        finding.hint = "Other replies may have the same fault. Later checks do not repeat it, and judge their scores."
        finding.details["caveat"] = ""  # no floor decides this
        return finding

    def _next_step(self, sent: dict[str, Any], output: list[int]) -> Step:
        """The scores are those before sampling, so forcing a token that will be listed changes none."""
        body = self.dialect.plain(self.served, [*sent["prompt"], *output], 1) | {"logprobs": 20} | LISTED
        body |= {name: sent[name] for name in self.dialect.with_lora(self.served, "")}
        steps = self._complete(body).steps
        if not steps or not steps[0].top:
            raise failures.empty("log-probabilities")
        return steps[0]

    def _require_known_steps(self, steps: Sequence[Step]) -> None:
        self.require_known(token for step in steps for token in (step.token, *dict(step.top)))

    def require_known(self, tokens: Iterable[int]) -> None:
        if (unknown := next((token for token in tokens if not 0 <= token < self.info.vocabulary), None)) is not None:
            raise UsageError(
                f"{self.served.name} serves another model: it gives token id {unknown:,}, and the reference has "
                f"{self.info.vocabulary:,} tokens."
            )


def _waves(planned: Sequence[Planned]) -> list[list[Planned]]:
    waves: list[list[Planned]] = []
    for request in planned:
        if request.waits or not waves:
            waves.append([])
        waves[-1].append(request)
    return waves


def _path_of(found: Completion, prompt: Tokens, earlier: Sequence[Tokens]) -> str:
    if not found.cached:
        return "alone"
    differences = [first_difference(prompt, other) for other in earlier]
    has_moved = all(at is not None and found.cached > at + _OUTPUT_IN_COMMON for at in differences)
    return MOVED_IN_THE_CACHE if has_moved else _FROM_THE_CACHE


def _features_of(body: dict[str, Any]) -> str:
    return json.dumps({name: None if name in _VARYING else value for name, value in body.items()}, sort_keys=True)


def _at_once(requests: Sequence[Callable[[], T]]) -> list[T]:
    start = threading.Barrier(len(requests))

    def ask(request: Callable[[], T]) -> T:
        start.wait()
        return request()

    answers = [in_background(functools.partial(ask, each)) for each in requests]
    if errors := [error for answer in answers if (error := answer.exception())]:
        # A crash says most, and a request that did not run says least.
        raise min(errors, key=lambda error: (not isinstance(error, Crash), isinstance(error, NotRun)))
    return [answer.result() for answer in answers]


def overlapped(replies: Sequence[Completion]) -> bool:
    """Whether the server worked on two requests at once. That both were waiting does not show it."""
    if replies and all(reply.busy is not None for reply in replies):
        elapsed = max(reply.received for reply in replies) - min(reply.sent for reply in replies)
        return sum(reply.busy or 0.0 for reply in replies) > elapsed
    # One after the other, the first tokens of a reply may still come before the last of the reply before it.
    middles = [reply.arrivals[1:-1] for reply in replies if len(reply.arrivals) > 3]
    return any(one[0] < other[-1] and other[0] < one[-1] for one, other in itertools.combinations(middles, 2))
