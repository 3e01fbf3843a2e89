"""The chat endpoint's log-probabilities, against those that the same prompt gets from the completions endpoint."""

from __future__ import annotations

from inferdiff.checks.chat.scores import allowed_between_requests
from inferdiff.checks.chat.traces import trace_of
from inferdiff.checks.chat.turn import Turn, asking, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.listed_scores import Scores, scores_of
from inferdiff.core.probe import Probe
from inferdiff.core.serving import TOP
from inferdiff.core.trace import Greedy, Trace
from inferdiff.core.words import plural
from inferdiff.inputs import chats
from inferdiff.judge.exact import first_difference


def report_the_same_logprobs(judge: Judge) -> None:
    require_template(judge)
    turn = send(judge, asking(chats.OPEN_QUESTIONS[1], ChatSettings(16, TOP)))
    prompt = turn.prompt.ids
    if prompt is None:
        raise NotRun("the server does not show the prompt of a chat")
    [completion] = turn.server.generate([prompt], Greedy(turn.call.settings.max_tokens))
    if completion.prompt != prompt:
        raise NotRun("the other endpoint does not take the same prompt")
    _require_as_many_scores(turn, completion)
    tokens = trace_of(turn).tokens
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
        raise _finding_of_both(turn, reason, turn.wrong_field("names"))
    if completion.top is None:
        return
    asked = turn.call.settings.top_logprobs
    expected = min(asked, completion.top[0].shape[-1])
    for at, step in enumerate(turn.choice.logprobs):
        names = [name for name, _ in step.top]
        # Different parts of characters share a text, so only ids are sure to be repeats.
        count = len(set(names)) if isinstance(step.token, int) else len(names)
        if count < expected:
            reason = f"At token {at + 1}, a chat has {plural(count, 'token')} in its top_logprobs. It asked for "
            raise _finding_of_both(turn, f"{reason}{asked}, and a completion gets {expected}.")


def _finding_of_both(turn: Turn, reason: str, probe: Probe | None = None) -> Finding:
    finding = turn.finding("logprobs", reason, probe)
    finding.origin = None  # it takes two calls
    return finding


def _compare_position(turn: Turn, at: int, in_completion: Scores, allowed: float) -> bool:
    """Returns whether there was a token to compare."""
    in_chat = turn.output.scores_at(at)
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
