"""Whether the candidate's chat template makes the prompt that the original's makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.tokenization.tokenizers import Tokenizers
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotApplicable, NotRun
from inferdiff.core.failures import engine_call
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.results import TOKENIZER_CALL
from inferdiff.core.words import plural
from inferdiff.inputs.chat_templates import rendered
from inferdiff.models.text import CheckpointText


class Conversations(CaseSpace):
    """A case is a conversation. The candidate's tokenizer reads both prompts, so only the templates count."""

    def __init__(self, tokenizers: Tokenizers, evidence: Evidence, conversations: Iterable[ChatPrompt]) -> None:
        evidence.details[TOKENIZER_CALL] = "chat_template"
        self._evidence = evidence
        self._conversations = conversations
        self._candidate = tokenizers.candidate
        self._decoding_method = "decode" if tokenizers.is_a_folder else "stream"
        original = tokenizers.original_text
        if not isinstance(original, CheckpointText) or not original.tokenizer.chat_template:
            raise NotApplicable("the original has no chat template")
        self._original = original
        if not self._candidate.info.has_chat_template:
            raise Finding("template", "The original has a chat template, and the candidate has none.")

    def fixed(self) -> Iterator[Case]:
        return (conversation.plain() for conversation in self._conversations)

    def takes(self, case: Case) -> bool:
        return case.keys() - {"tools"} == {"messages"}

    def run(self, case: Case) -> None:
        conversation = ChatPrompt.of(case)
        try:
            expected = rendered(self._original, conversation)
        except Exception as error:  # a template may refuse a role
            raise NotRun("the original's chat template refuses the conversation") from error
        assert expected is not None
        actual_ids = self._candidates_ids(conversation)
        self._evidence.record(Aspect.TEMPLATE, Against.ORIGINAL)
        if actual_ids != self._encode(expected):
            what = plural(len(conversation.messages), "message") + (" with tools" if conversation.tools else "")
            finding = Finding("template", f"The chat template makes another prompt of {what}.")
            [actual] = getattr(self._candidate, self._decoding_method)([actual_ids])
            finding.details = {"output": actual, "expected": expected}
            raise finding
        agreeing = plural(self._evidence.cases + 1, "conversation")
        self._evidence.summary = f"The template makes the same prompt of {agreeing}."

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding:
        def fails(conversation: ChatPrompt) -> bool:
            nonlocal finding
            smaller = attempt(conversation.plain())
            finding = smaller or finding
            return smaller is not None

        if finding.input:
            with contextlib.suppress(OutOfTime):
                ChatPrompt.of(finding.input).shrink(fails)
        return finding

    def _candidates_ids(self, conversation: ChatPrompt) -> list[int]:
        """The candidate's prompt. If its engine takes no tools, transformers renders them with its template."""
        template = self._candidate.info.template_for_tools
        if not (conversation.tools and template):
            return self._candidate.chat(conversation.messages, conversation.tools)
        with engine_call("Applying the chat template"):
            prompt = self._original.tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
            )
        return self._encode(str(prompt))

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._candidate.encode([text])[0].tolist()
        return ids
