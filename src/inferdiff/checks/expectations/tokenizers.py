"""The script for a tokenizer's finding: what the tokenizer is given, and what the original's makes of that."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Crash, Finding
from inferdiff.engines.scripts import Assertion, NeedsInferdiff, Steps
from inferdiff.models.standard import Standard, frame_of

_A_QUESTION = [{"role": "user", "content": "Which ferry leaves first?"}]


def steps(method: str, finding: Finding, subject: Subject) -> Steps:
    """``method`` is what the check asked of the tokenizer."""
    original = subject.sources.require_original()
    standard = subject.memo.get("standard", lambda: Standard(original, subject.sources.text))
    case = finding.input or {}
    expected: dict[str, Any]
    if method == "chat_template":
        if "tools" in case:
            raise NeedsInferdiff("it renders tools")
        messages = case.get("messages", _A_QUESTION)
        tokenizer = vars(subject.sources.text)["tokenizer"]
        arguments: dict[str, Any] = {"messages": messages}
        expected = {"output": tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)}
    elif method == "frame":
        if _config_sets_the_frame(original.folder) and frame_of(subject.auto_tokenizer) != frame_of(standard):
            raise NeedsInferdiff("the original's files disagree on what goes around a prompt")
        method = "encode"
        arguments = {"texts": ["a"], "framed": True}
        expected = {"output": [standard.encode(["a"], framed=True)[0].tolist()]}
    else:
        arguments, expected = _for_texts(method, case.get("texts", []), standard)
    if isinstance(finding, Crash):
        assertion = None
    elif method.startswith("auto_"):  # the script reads what it expects from the model's own tokenizer.json
        assertion = Assertion("same_as_the_file", fits_any_model=True)
    else:
        assertion = Assertion("expected_output", expected)
    return Steps(method, arguments, assertion, setup="auto_tokenizer" if method.startswith("auto_") else "tokenizer")


def _for_texts(method: str, texts: list[str], standard: Standard) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of a call that encodes these texts or decodes their ids, and what it should give."""
    if not texts:
        raise NeedsInferdiff("it came from no text")
    sequences = [ids.tolist() for ids in standard.encode(texts)]
    if method.endswith("encode"):
        return {"texts": texts, "framed": False}, {"output": sequences}
    expected = {
        "output": standard.decode(sequences),
        "drops_spaces": not standard.keeps_spaces,
        "adds_a_space": standard.adds_a_space,
    }
    return {"sequences": sequences}, expected


def _config_sets_the_frame(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return config.is_file() and bool({"add_bos_token", "add_eos_token"} & json.loads(config.read_bytes()).keys())
