"""What a model's Modelfile tells of a finding's cause, and the line of it that mends the finding."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from inferdiff.core.errors import Finding
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.sampler import Sampler
from inferdiff.core.serving import FittingPenalties
from inferdiff.engines.server.advice import GivesAdvice
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.ollama import go_template
from inferdiff.engines.server.served import Served
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import ChatSpec

PENALTY_NAMES = {
    "repetition_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
"""Ollama's name for each penalty of a ``Sampler``."""
_BUILT_IN_PENALTY = 1.1
"""The repeat_penalty of a model whose Modelfile sets none."""
_NO_TEMPLATE = "{{ .Prompt }}"
_BUILT_IN_TEMPLATES = {
    *("3d8766305b70", "34ed3812a77d", "e3b2721cec51", "1c4b2e51cf10", "144e31793e9e", "cedc23829af0", "6811aaaa5e18"),
    *("4ea0df93422f", "680a6206c576", "d6bde791ae5d", "3f74e056f96c", "61dc7b1a7715", "25183b8f5dc6", "c502cd931388"),
    *("e4ef0210ea1e", "35360843d0c8", "2a9a67ad51b4", "60851c266b6f", "afb92aa3328d", "a212eb1556b1"),
}
"""How the SHA-256 starts of each template that an import may pick: the files template/*.gotmpl of Ollama's source."""


@dataclass(frozen=True)
class Modelfile:
    template: str
    parameters: Mapping[str, str]
    adds_messages: bool
    has_a_renderer: bool

    @classmethod
    def of(cls, client: Client, served: Served) -> Modelfile | None:
        """The Modelfile of a served model, or ``None`` behind a gateway that hides it."""
        shown = client.optional_object("/api/show", {"model": served.model})
        if "modelfile" not in shown:
            return None
        return cls(
            template=str(shown.get("template", "")),
            parameters=dict(re.findall(r"(?m)^(\w+) +([-+.\de]+)$", str(shown.get("parameters", "")))),
            adds_messages=bool(shown.get("system") or shown.get("messages")),
            has_a_renderer=bool(re.search(r"(?m)^RENDERER ", str(shown["modelfile"]))),
        )

    @property
    def has_a_built_in_template(self) -> bool:
        digest = hashlib.sha256(self.template.encode(errors="replace")).hexdigest()
        return self.template == _NO_TEMPLATE or digest[:12] in _BUILT_IN_TEMPLATES

    @property
    def runs_jinja(self) -> bool:
        """Whether its template is Jinja. From 0.30 on, a model without a Go template may get its GGUF file's own."""
        return "{%" in self.template


class ModelfileAdviser(GivesAdvice):
    def on_template(self, finding: Finding, client: Client, served: Served, spec: ChatSpec, prompt: ChatPrompt) -> None:
        modelfile = Modelfile.of(client, served)
        if not modelfile:
            return
        if modelfile.adds_messages:
            finding.hint = "The Modelfile adds to each conversation. Check the model without SYSTEM and MESSAGE lines."
        elif modelfile.has_a_renderer:
            finding.hint = "Ollama renders this model's prompts in its own code, which the Modelfile's RENDERER names."
        elif modelfile.runs_jinja:
            finding.hint = "Ollama runs the Jinja template of the GGUF file. Compare that with the model's own."
        elif modelfile.has_a_built_in_template:
            finding.tags.add("built-in-template")
            finding.hint = f"The Modelfile has no TEMPLATE for this model. {_right_template(spec, prompt)}"
        else:
            finding.hint = f"The TEMPLATE of the Modelfile differs from the model's. {_right_template(spec, prompt)}"

    def on_penalty(
        self, finding: Finding, client: Client, served: Served, own: Sampler, fitting: FittingPenalties | None
    ) -> None:
        modelfile = Modelfile.of(client, served)
        if not modelfile:
            super().on_penalty(finding, client, served, own, fitting)
            return
        right = {parameter: getattr(own, setting) for setting, parameter in PENALTY_NAMES.items()}
        right["repeat_last_n"] = 64
        stated = {name: float(modelfile.parameters[name]) for name in right if name in modelfile.parameters}
        wrong = [name for name, value in stated.items() if value != right[name]]
        if wrong:
            settings = " and ".join(f"{name} {stated[name]:g}" for name in wrong)
            finding.hint = f"{finding.hint} The Modelfile sets {settings}."
        if "repeat_penalty" not in stated and own.repetition_penalty != _BUILT_IN_PENALTY:
            built_in_fits = fitting is None or _BUILT_IN_PENALTY in fitting.get("repetition_penalty", ())
            if built_in_fits and not wrong:
                finding.tags.add("built-in-penalty")
            wrong.append("repeat_penalty")
        if wrong:
            lines = " and ".join(f"`PARAMETER {name} {right[name]:g}`" for name in wrong)
            finding.hint = f"{finding.hint} For the model's own penalties, the Modelfile needs {lines}."

    def on_truncation(self, finding: Finding, client: Client, served: Served) -> None:
        modelfile = Modelfile.of(client, served)
        if not modelfile:
            return
        if size := modelfile.parameters.get("num_ctx"):
            finding.hint = f"The Modelfile sets the context with `PARAMETER num_ctx {size}`. Raise that"
        else:
            finding.hint = "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH"
        finding.hint += " to hold your longest prompts. Ollama allows no more than the model's own context."


def _right_template(spec: ChatSpec, prompt: ChatPrompt) -> str:
    """The sentence that says how to get a TEMPLATE which gives the model's own prompts."""
    by_hand = "A Modelfile takes Go's syntax and no Jinja, so translate"
    if prompt.tools:
        return f"{by_hand} the part of the model's template that writes tools, their calls and their results."
    if line := go_template.modelfile_line(spec, [prompt.messages, *chats.CONVERSATIONS]):
        return f"For conversations without tools, this line gives the model's own prompts: {line}"
    return f"{by_hand} the model's template, and check again."
