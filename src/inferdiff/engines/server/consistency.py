"""What a completion must say besides its scores. Its text, counts and finish reason all follow from its tokens.

Each rule yields the ways in which a reply contradicts its request, itself or the model's tokenizer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import UNSET

from inferdiff.core.responses import TokenLogprob
from inferdiff.core.server_traits import ServerTraits
from inferdiff.core.serving import TOP
from inferdiff.engines.server import schema
from inferdiff.engines.server.gaps import Output
from inferdiff.engines.server.printing import MARKER, may_be_silent, reads_as
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.served import within
from inferdiff.models.chat_spec import BROKEN, ChatSpec

FINISHED = ("stop", "length")
"""The reasons for which a completion may rightly end."""
UNDERFLOW = -80.0
"""Below this a float32 probability loses its digits, and llama-server takes the logarithm of one."""
_LONGEST_CHARACTER = 8
"""In tokens, with room for control tokens between its bytes."""
_NEARLY_ALL = 0.9
"""Of the probability. Rounding moves a sum by less than the rest."""


@dataclass(frozen=True)
class Case:
    """A request on token ids and its reply, with what is known of the server and the model."""

    prompt: Sequence[int]
    max_tokens: int
    completion: Completion
    output: Output
    traits: ServerTraits
    spec: ChatSpec | None
    """The model's own tokenizer, if it is at hand."""
    context: int | None = None

    @property
    def listed_steps(self) -> list[TokenLogprob]:
        """The steps of the reply itself, without those that further requests have filled in."""
        return self.completion.choice.logprobs

    @property
    def listed_tokens(self) -> list[schema.ChosenToken]:
        """The reply's tokens as llama-server sent them. Other servers list none in this form."""
        return [token for part in self.completion.choice_parts for token in part.listed_tokens]

    @property
    def text(self) -> str:
        return self.completion.choice.content


@dataclass(frozen=True)
class Contradiction:
    sentence: str
    field: str | None = None
    """The field that shows it, by its name for ``ChatResponse.observed``, if a single one does."""


def contradictions(case: Case) -> Iterator[tuple[str, Contradiction]]:
    """The first contradiction that each rule finds, with the rule's tag."""
    rules: list[tuple[str, Callable[[Case], Iterator[Contradiction]]]] = [
        ("wrong-choices", _wrong_choices),
        ("wrong-logprobs", _wrong_logprobs),
        ("wrong-usage", _wrong_usage),
        ("wrong-finish", _wrong_finish_reason),
        ("wrong-text", _text_against_bytes),
        ("wrong-text", _text_against_tokenizer),
    ]
    for tag, rule in rules:
        if contradiction := next(rule(case), None):
            yield tag, contradiction


def _wrong_choices(case: Case) -> Iterator[Contradiction]:
    parts = case.completion.choice_parts
    right_indexes = (0,) if case.traits.lists_usage_and_end_token else (0, UNSET)
    if any(part.index not in right_indexes for part in parts):
        yield Contradiction("One choice was asked for, and the reply has one whose index is not 0.")
    finished_at = next(position for position, part in enumerate(parts) if part.finish_reason)
    if any(part.text for part in parts[finished_at + 1 :]):
        yield Contradiction("The reply goes on after its finish reason.")
    if any(part.prompt_token_ids not in (None, list(case.prompt)) for part in parts):
        yield Contradiction("The reply's prompt_token_ids are not the ids that were sent.")


def _wrong_logprobs(case: Case) -> Iterator[Contradiction]:
    token_ids = [token for part in case.completion.choice_parts for token in part.token_ids or ()]
    if token_ids and token_ids != [step.token for step in case.listed_steps]:
        yield Contradiction("The reply's token_ids are not the tokens of its log-probabilities.")
    # llama-server may list no top tokens where a draft model proposed the token.
    was_drafted = any(within(chunk.timings, "draft_n") for chunk in case.completion.chunks)
    for number, step in enumerate(case.listed_steps, start=1):
        if not step.top and (was_drafted or not case.traits.lists_top_ids):
            continue
        top = dict(step.top)
        if len(top) < TOP and case.traits.lists_top_ids:
            yield Contradiction(
                f"At token {number}, the reply lists {len(top)} different tokens as the likeliest {TOP}."
            )
        if top.get(step.token, step.logprob) != step.logprob:
            yield Contradiction(
                f"At token {number}, id {step.token} has the log-probability {step.logprob:.6g} as the chosen token, "
                f"and {top[step.token]:.6g} among the likeliest."
            )
        # A score that underflows is not compared with the reference's. But then the better ones leave nothing over.
        scores = [score for _, score in step.top]
        total = sum(math.exp(min(score, 1.0)) for score in scores)
        if min(scores, default=0.0) < UNDERFLOW and total < _NEARLY_ALL:
            yield Contradiction(
                f"At token {number}, some listed tokens are impossible, and the others add up to {total:.2g}."
            )
    for number, token in enumerate(case.listed_tokens, start=1):
        if not _is_best_first(token.top_logprobs or []):
            yield Contradiction(f"At token {number}, the likeliest tokens are not in order.")


def _is_best_first(top: list[schema.Token]) -> bool:
    """Whether the tokens are in the order of their scores. With a NaN among them, any order will do."""
    scores = [token.logprob for token in top if token.logprob is not None and not math.isnan(token.logprob)]
    return len(scores) < len(top) or scores == sorted(scores, reverse=True)


def _wrong_usage(case: Case) -> Iterator[Contradiction]:
    usage = case.completion.response
    if case.traits.lists_usage_and_end_token and usage.total_tokens is None:
        yield Contradiction("The reply has no usage, or one without total_tokens.", "total_tokens")
    if usage.prompt_tokens is None or usage.new_tokens is None:
        return
    sent = len(case.prompt)
    if usage.prompt_tokens != sent:
        yield Contradiction(
            f"The reply's usage has {usage.prompt_tokens:,} as prompt_tokens, and {sent:,} were sent.", "prompt_tokens"
        )
    generated = len(case.output.steps)
    right_counts = [generated]
    if case.completion.choice.finish == "stop" and not case.traits.lists_usage_and_end_token:
        right_counts.append(generated + 1)  # it may count an end token that it does not list
    if case.output.is_whole and usage.new_tokens not in right_counts:
        yield Contradiction(
            f"The reply's usage has {usage.new_tokens:,} as completion_tokens, and it has {generated:,} tokens.",
            "new_tokens",
        )
    if usage.total_tokens not in (None, usage.prompt_tokens + usage.new_tokens):
        yield Contradiction(
            f"The reply's usage has {usage.total_tokens:,} as total_tokens, which is not the sum of its parts.",
            "total_tokens",
        )
    if not 0 <= (usage.cached_tokens or 0) <= sent:
        yield Contradiction(f"The reply's usage has {usage.cached_tokens:,} as cached_tokens, of a prompt of {sent:,}.")


def _wrong_finish_reason(case: Case) -> Iterator[Contradiction]:
    finish = case.completion.choice.finish
    steps = case.output.steps
    if finish not in FINISHED:
        yield Contradiction(f"The finish reason is {finish!r}, which is neither 'stop' nor 'length'.", "finish")
    if not case.output.is_whole:
        return
    is_full = case.context is not None and len(case.prompt) + len(steps) >= case.context
    if finish == "length" and len(steps) < case.max_tokens and not is_full:
        yield Contradiction(
            f"The finish reason is 'length' after {len(steps)} tokens, of {case.max_tokens} asked for.", "finish"
        )
    if finish == "stop" and case.traits.lists_usage_and_end_token:
        last = steps[-1].token_id
        if case.spec:
            text = case.spec.decode([last])
            is_an_end = may_be_silent(last, case.spec)
        else:
            text = steps[-1].top_bytes.get(last, b"").decode(errors="replace")
            # llama-server prints no control token by default, and other servers do not give a token's bytes.
            is_an_end = not text or bool(MARKER.fullmatch(text)) or _has_a_stand_in_vocabulary(case)
        if not is_an_end:
            yield Contradiction(
                f"The finish reason is 'stop', but the last token, {text!r} (id {last}), is no end token.", "finish"
            )


def _text_against_bytes(case: Case) -> Iterator[Contradiction]:
    """llama-server gives each token's bytes, so its texts can be checked without a tokenizer."""
    if not case.listed_tokens:
        return
    for chosen in case.listed_tokens:
        for token in (chosen, *(chosen.top_logprobs or ())):
            token_bytes = bytes(token.bytes or ())
            name = None if token.token is UNSET else token.token
            if _is_text(token_bytes) and name != token_bytes.decode():
                yield Contradiction(f"The reply names id {token.id} {name!r}, and its bytes are {token_bytes!r}.")
    lists_all_tokens = len(case.listed_steps) == case.completion.response.new_tokens
    for number, step in enumerate(case.listed_steps, start=1):
        as_chosen = step.raw_bytes
        as_top = step.top_bytes.get(step.token_id, as_chosen)
        if not as_chosen.endswith(as_top) or (step.unlisted_bytes and lists_all_tokens):
            yield Contradiction(
                f"At token {number}, id {step.token} is {as_chosen!r} as chosen, and {as_top!r} among the likeliest."
            )
    all_bytes = b"".join(bytes(token.bytes or ()) for token in case.listed_tokens)
    spelled = all_bytes.decode(errors="replace").replace(BROKEN, "")
    starts_as_spelled = case.text.replace(BROKEN, "").startswith(spelled)
    if not starts_as_spelled or not _may_be_unlisted(_text_after(case.text, len(spelled)), case.output):
        yield Contradiction(
            f"The reply's text is {case.text!r}, and the bytes of its tokens are {spelled!r}.", "content"
        )


def _text_after(text: str, count: int) -> str:
    """The text after so many characters that are not broken."""
    ends = [position + 1 for position, char in enumerate(text) if char != BROKEN]
    return text[ends[count - 1] :] if count else text


def _may_be_unlisted(rest: str, output: Output) -> bool:
    """Whether this text may follow the last listed token. The first token after that must leave a character open."""
    if not rest.strip(BROKEN) or not output.is_whole:
        return True
    unlisted = output.steps[output.listed_end :]
    if not unlisted:
        return False
    ascii_start = "".join(itertools.takewhile(str.isascii, rest)).encode()
    candidates = unlisted[0].top_bytes.values()
    return any(candidate.startswith(ascii_start) and not _is_text(candidate) for candidate in candidates)


def _text_against_tokenizer(case: Case) -> Iterator[Contradiction]:
    """Only the model's own tokenizer.json is sure to decode as the model is meant to, so no other is used."""
    spec = case.spec
    if not spec or not spec.is_exact or _has_a_stand_in_vocabulary(case):
        return
    output = case.output
    tokens = output.tokens[: output.listed_end]  # a stream holds the text of an unlisted end back
    ends_as_listed = output.is_whole and output.listed_end == len(output.steps)
    # After a prompt that ends within a character, vLLM's decoder starts its text in the prompt.
    follows_a_character = not spec.decode(case.prompt[-_LONGEST_CHARACTER:], control=False).endswith(BROKEN)
    if follows_a_character and not reads_as(case.text, tokens, spec, may_go_on=not ends_as_listed):
        yield Contradiction(
            f"The reply's text is {case.text!r}, and the model's tokenizer gives {spec.decode(tokens)!r}.", "content"
        )
    for token, text in _top_texts(case.listed_steps).items():
        if not may_be_silent(token, spec) and text != spec.texts[token]:
            yield Contradiction(
                f"The reply has {text!r} for id {token}, which is {spec.texts[token]!r} in the model's tokenizer."
            )


def _top_texts(steps: Sequence[TokenLogprob]) -> dict[int, str]:
    """The text of each top token whose bytes are whole characters."""
    texts = {}
    for step in steps:
        for token, token_bytes in step.top_bytes.items():
            if _is_text(token_bytes):
                texts[token] = token_bytes.decode()
    return texts


def _has_a_stand_in_vocabulary(case: Case) -> bool:
    """A GGUF file that inferdiff writes without the model's tokenizer prints each token as its id, as in ``[98]``."""
    for step in case.listed_steps:
        if f"[{step.token}]" in case.text:
            return True
        if any(token_bytes == b"[%d]" % token for token, token_bytes in step.top_bytes.items()):
            return True
    return False


def _is_text(data: bytes) -> bool:
    return BROKEN not in data.decode(errors="replace")
