"""ctransformers' part of a standalone script, which is its tokenizer alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from inferdiff.core.errors import Crash
from inferdiff.core.results import Result
from inferdiff.engines.expressions import Code, Named, call
from inferdiff.engines.scripts import Facts, Part, absolute


class Script(Part):
    takes = "a GGML file"

    def __init__(self, result: Result, facts: Facts, dtype: str) -> None:
        super().__init__(result, facts, dtype)
        self.tells_its_crash = result.kind == "crash:overflow"

    def own_verdict(self) -> Code | None:
        if not self.tells_its_crash:
            return None
        tokenizer = call("inferdiff.engines.ctransformers.tokenizer:LegacyTokenizer", call(absolute, self.path))
        return call(overflows, tokenizer, Named("TEXTS", self.facts["given"]))


def overflows(tokenizer: Any, texts: Sequence[str]) -> bool:
    try:
        tokenizer.encode(texts)
    except Crash as crash:
        print(crash.reason)
        return True
    print("All ids fit into their buffer.")
    return False
