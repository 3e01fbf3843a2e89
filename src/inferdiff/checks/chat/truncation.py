"""A prompt past the server's context must be refused or read whole, and never be answered in part."""

from __future__ import annotations

from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.chat.replies import record_reply
from inferdiff.checks.chat.turn import Turn, asking, chat_spec, recorded_server, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.budget import Budget
from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import FATAL, Crash, Finding, NotRun, Refused
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.tags import DEVICE_FAILED
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import ChatSpec

_FILLER = "The ferry leaves at seven and calls at every island. "


def longest_context(profile: str) -> int:
    """The longest context that a run of this profile pays to overflow."""
    return 1 << 20 if profile == "nightly" else 16_400


class PastTheContext(CaseSpace):
    """One conversation of so many messages, which together are a tenth longer than the context."""

    def __init__(self, judge: Judge, messages: int) -> None:
        self._judge = judge
        self._messages = messages

    def run(self, case: Case) -> None:
        judge = self._judge
        require_template(judge)
        context = self._affordable_context()
        if send(judge, asking(chats.OPEN_QUESTIONS[0], ChatSettings(1))).response.prompt_tokens is None:
            raise NotRun("the server does not count the tokens of a prompt")
        spec = chat_spec(judge)
        repeats = 1 + (context + 64) * 110 // _size_of(_FILLER * 100, spec) // self._messages
        text = _FILLER * repeats
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index in range(self._messages)]
        promise = f"a prompt past the context of {context:,} tokens is refused or read whole"
        try:
            turn = send(judge, Chat(ChatPrompt(messages), ChatSettings(1)), may_overflow=True)
        except (Refused, Crash) as error:  # this request is not valid, so any error will do that leaves the server up
            if isinstance(error, Crash) and (error.kind in FATAL or DEVICE_FAILED in error.tags):
                raise
            record_reply(judge.evidence, promise)
            return
        if turn.response.prompt_tokens is None:
            raise NotRun("the server does not count the tokens of this prompt")
        record_reply(judge.evidence, promise)
        least = self._messages * _size_of(text, spec) * 19 // 20
        if turn.response.prompt_tokens < least:
            raise _finding(turn, f"It has over {least:,} tokens.", least)

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding:
        """A shorter prompt would fit, and each try would cost nearly a whole context."""
        return finding

    def _affordable_context(self) -> int:
        subject = self._judge.subject
        context = recorded_server(self._judge).info.stated_context or subject.context
        if not context:
            raise NotRun("neither the server nor a model tells the context")
        if context > longest_context(subject.options.profile):
            raise NotRun(f"a prompt past the context of {context:,} tokens is costly: --profile nightly sends it")
        return context


def of_a_conversation(turn: Turn) -> Finding | None:
    """The finding for a conversation that does not fit the context, and that the server has answered in part."""
    context = turn.server.info.stated_context
    size = turn.prompt.expected_size
    counted = turn.response.prompt_tokens
    if not turn.spec or context is None or size is None or counted is None or size <= max(context, counted):
        return None
    if shown := turn.prompt.shown_text:
        has_all_messages = all(message["content"].strip() in shown for message in turn.conversation.messages)
        if has_all_messages and len(turn.spec.encode(shown)) <= counted:
            return None  # it is short because the server has another template
    return _finding(turn, f"It has {size:,} tokens.", least=size)


def _finding(turn: Turn, sentence_on_its_size: str, least: int) -> Finding:
    counted = turn.response.prompt_tokens or 0
    reason = f"{sentence_on_its_size} The server answers without an error, from {counted:,} of them."
    hint = "Have the server refuse such a prompt, or give it a context that your longest prompts fit into."
    finding = turn.finding("truncation", reason, turn.probe("prompt_tokens", least=least), hint=hint)
    turn.server.adviser().on_truncation(finding)
    return finding


def _size_of(text: str, spec: ChatSpec | None) -> int:
    """The number of its tokens. Without a tokenizer it is that of its words, which is no more."""
    return len(spec.encode(text)) if spec else len(text.split())
