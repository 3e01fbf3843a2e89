"""What the templates of ctransformers' scripts need to know. inferdiff checks only its tokenizer."""

from __future__ import annotations

from typing import Any

from inferdiff.core.errors import Finding
from inferdiff.engines import scripts
from inferdiff.engines.scripts import Assertion, Loaded, Steps


class Script(scripts.Script):
    model_argument = "a GGML file"

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        return {"model_type": loaded.file.model_type}

    def own_steps(self, loaded: Loaded, finding: Finding) -> Steps | None:
        """A write past a buffer would kill the script only by chance, so it counts the ids instead."""
        if finding.kind != "crash:overflow" or not finding.input:
            return None
        assertion = Assertion("no_overflow", fits_any_model=True)
        return Steps("encode", {"texts": finding.input["texts"], "framed": False}, assertion, setup="tokenizer")
