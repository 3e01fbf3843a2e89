"""A chat's log-probabilities: against the reference, against each other, and against the completions endpoint."""

from __future__ import annotations

import numpy as np

from inferdiff.checks.chat import unlisted
from inferdiff.checks.chat.turn import UNDERFLOW, Turn, require_template
from inferdiff.checks.subject import Judge
from inferdiff.core.chat import Ask
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.responses import TokenLogprob
from inferdiff.core.trace import Floats, Greedy, Trace
from inferdiff.core.words import plural
from inferdiff.engines.recorded.recording import scores_of
from inferdiff.inputs import chats
from inferdiff.judge import calibration
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import log_softmax
from inferdiff.models.chat_spec import BROKEN, ChatSpec


def are_the_references(turn: Turn) -> bool:
    if turn.judge.subject.candidate.lacks_reference or not turn.choice.logprobs:
        return False
    trace = turn.trace()
    if trace.logprobs is None:
        raise NotRun("the reply has more tokens than log-probabilities")
    turn.judge.equal_up_to_rounding([trace])
    _require_underflows_to_be_real(turn, trace)
    return True


def choices_are_the_references(turn: Turn) -> bool:
    """For a reply without log-probabilities."""
    if turn.judge.subject.candidate.lacks_reference or turn.choice.logprobs:
        return False
    return unlisted.text_is_the_references(turn)


def _require_underflows_to_be_real(turn: Turn, trace: Trace) -> None:
    """A trace leaves out the top scores that have lost their digits. The reference must find them tiny too."""
    for at, step in enumerate(turn.choice.logprobs[: len(trace.tokens)]):
        for name, score in step.top:
            token = turn.id_of(name)
            if token is None or not score < UNDERFLOW:
                continue
            turn.server.completions.require_known([token])
            expected = log_softmax(turn.judge.rescore(trace)[0].truth)[at, token]
            if expected > UNDERFLOW / 2:
                reason = f"At token {at + 1}, {turn.token_text(token)} has the log-probability {score:.4g}. "
                raise turn.finding("logprobs", f"{reason}The reference gives it {expected:.4g}.")


def agree_with_each_other(turn: Turn) -> bool:
    """A token has one log-probability and one text, wherever the reply lists it. This needs no reference."""
    for at, step in enumerate(turn.choice.logprobs):
        among_the_top = [score for name, score in step.top if name == step.token]
        if isinstance(step.token, int) and among_the_top and not _is_among(step.logprob, among_the_top):
            reason = f"Token {at + 1} has the log-probability {step.logprob:.4g}, and {among_the_top[0]:.4g} "
            raise turn.finding("logprobs", f"{reason}among its own top_logprobs.")
        if turn.spec and turn.spec.is_exact and (token := _misspelled(step, turn.spec)) is not None:
            reason = f"At token {at + 1}, the log-probabilities list {turn.token_text(token)} as {step.texts[token]!r}."
            raise turn.finding("logprobs", reason)
        if turn.server.traits.has_known_reply_fields and (token := _with_other_bytes(step)) is not None:
            reason = f"At token {at + 1}, the `token` and the `bytes` of {turn.token_text(token)} disagree."
            raise turn.finding("logprobs", reason)
    return False  # nothing here says that a score is right


def _is_among(score: float, scores: list[float]) -> bool:
    return bool(np.isclose(score, scores, rtol=0, atol=calibration.OWN_SCORES, equal_nan=True).any())


def _misspelled(step: TokenLogprob, spec: ChatSpec) -> int | None:
    """Control tokens and parts of characters have no agreed text. A token's text may follow text that was held back."""
    for token, text in step.texts.items():
        if not text or token in spec.control or not 0 <= token < len(spec.texts):
            continue
        expected = spec.texts[token]
        if BROKEN not in expected + text and not text.strip().endswith(expected.strip()):
            return token
    return None


def _with_other_bytes(step: TokenLogprob) -> int | None:
    """The text of a part of a character is cut or replaced, so only whole characters are compared."""
    for token, spelling in step.spellings.items():
        decoded = spelling.decode(errors="replace")
        if BROKEN not in decoded and decoded != step.texts.get(token):
            return token
    return None


def allowed_between_requests(turn: Turn) -> Floats:
    """At each position of the reply, how far two requests' log-probabilities may differ by rounding."""
    _, floor = turn.judge.rescore(turn.trace())
    return 2 * floor.limit("token/worst") * floor.logprob


def equal_the_completions(judge: Judge) -> None:
    require_template(judge)
    turn = Turn(judge, Ask([chats.OPEN_QUESTIONS[1]], 16))
    if turn.prompt is None:
        raise NotRun("the server does not show the prompt of a chat")
    [completion] = turn.server.generate([turn.prompt], Greedy(turn.ask.new_tokens))
    if completion.prompt != turn.prompt:
        raise NotRun("the other endpoint does not take the same prompt")
    _require_as_many_scores(turn, completion)
    tokens = turn.trace().tokens
    allowed = allowed_between_requests(turn)
    parted_at = first_difference(tokens, completion.tokens)
    compared = 0
    for at, in_completion in enumerate(scores_of(completion)[: len(tokens)]):
        compared += _compare_position(turn, at, in_completion, allowed[at])
        if at == parted_at:
            break
    if not compared:
        raise NotRun("the two endpoints list no token in common")
    judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
    judge.evidence.summary = f"Both endpoints report the same log-probabilities at {plural(compared, 'position')}."


def _require_as_many_scores(turn: Turn, completion: Trace) -> None:
    """The completion shows that the server has the scores that the chat request asked for."""
    if not turn.choice.logprobs and turn.choice.content.strip():
        reason = "The chat endpoint ignores `logprobs` without an error, though the completions endpoint gives them."
        raise turn.finding("logprobs", reason, field="names", wrong=[])
    if completion.top is None:
        return
    expected = min(turn.ask.top, completion.top[0].shape[-1])
    for at, step in enumerate(turn.choice.logprobs):
        names = [name for name, _ in step.top]
        # Different parts of characters share a text, so only ids are sure to be repeats.
        count = len(set(names)) if isinstance(step.token, int) else len(names)
        if count < expected:
            reason = f"At token {at + 1}, a chat has {plural(count, 'token')} in its top_logprobs. It asked for "
            raise turn.finding("logprobs", f"{reason}{turn.ask.top}, and a completion gets {expected}.")


def _compare_position(turn: Turn, at: int, in_completion: dict[int, float], allowed: float) -> bool:
    """Returns whether there was a token to compare."""
    in_chat = turn.listed_at(at)
    shared = in_chat.keys() & in_completion.keys()
    if not shared and min(len(in_chat), len(in_completion)) > 1:
        best = [turn.token_text(next(iter(scores))) for scores in (in_chat, in_completion)]
        reason = f"At token {at + 1}, the top tokens of a chat and of a completion have none in common. "
        raise Finding("logprobs", f"{reason}The best is {best[0]} in the chat, and {best[1]} in the completion.")
    for token in shared:
        if not abs(in_chat[token] - in_completion[token]) <= allowed:
            reason = f"At token {at + 1}, {turn.token_text(token)} has the log-probability {in_chat[token]:.4g} "
            raise Finding("logprobs", f"{reason}in a chat, and {in_completion[token]:.4g} in a completion.")
    return bool(shared)
