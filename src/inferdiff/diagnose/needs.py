"""Which settings a finding needs. Each claim rests on a call that differs from the failing one in that setting."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Protocol

from inferdiff.core.budget import OutOfTime
from inferdiff.core.kernels import HUB
from inferdiff.core.options import DTYPES
from inferdiff.core.requests import Origin, Request
from inferdiff.core.trace import Beam, Decoding, Greedy

_OF_A_SERVER = {"stream": ("streaming", "without streaming"), "crowd": ("concurrent requests", "in a single request")}


class Shows(Protocol):
    def __call__(self, call: Request, *, cache: bool = True, dtype: str | None = None) -> bool | None:
        """Whether the fault shows. ``None`` if the call did not run, failed in another way, or came close."""


class Needs:
    def __init__(
        self, origin: Origin, first: Request, shows: Shows, other_tokens: Callable[[int, int], list[int]]
    ) -> None:
        """``first`` showed the fault before it was shrunk. ``other_tokens`` takes a length and a variant."""
        self._origin = origin
        self._call, self._first = origin.call, first
        self._settings = origin.call.settings
        self._shows = shows
        self._other_tokens = other_tokens
        self._needed: list[str] = []
        self._also: list[str] = []
        self.settings: list[str] = []
        """Those with a label that the fault was seen to need."""
        self.dtypes: list[str] = []
        """All in which the fault was seen to show, the finding's own first."""

    def sentence(self, dtype: str) -> str | None:
        self.dtypes = [dtype]
        with contextlib.suppress(OutOfTime):
            for experiments in (self._beams, self._batch, self._features, self._cache, self._kernel, self._lengths):
                experiments()
            self._other_dtypes(dtype)
        anywhere = set(self.dtypes) >= set(DTYPES)
        others = ["in any dtype"] if anywhere else [f"in {each}" for each in self.dtypes[1:]]
        if not self._needed and not self._also and not others:
            return None
        said = (
            f"The fault needs {_listed(self._needed)}."
            if self._needed
            else "No setting that was tried avoids the fault."
        )
        return said + f" It also shows {_listed([*self._also, *others])}." * bool(self._also or others)

    def _record(self, shown: bool | None, needed: str, also: str | None = None) -> None:
        if shown is False:
            self._needed.append(needed)
        elif shown and also:
            self._also.append(also)

    def _beams(self) -> None:
        settings = self._call.arguments.get("settings")
        if not isinstance(settings, Beam):
            return
        if settings.width > 1 and self._shows(self._call.changed(width=settings.width - 1)) is False:
            wider = self._call.changed(width=settings.width + 1)
            self._needed.append(f"{self._count(settings.width, self._first.settings['width'], wider)} beams")
        else:
            greedy = Request("generate", self._call.arguments | {"settings": as_greedy(settings)})
            self._record(self._shows(greedy), "beam search", "without beams")

    def _batch(self) -> None:
        call, trace = self._call, self._origin.trace
        if call.method in ("converse", "reuse") and trace:
            fresh = Request("generate", {"prompts": [trace.prompt], "settings": trace.settings})
            kept = "the KV cache of the turn before" if call.method == "converse" else "a reused prefix"
            self._record(self._shows(fresh), kept, "with an empty KV cache")
        elif call.method in _OF_A_SERVER:
            self._record(self._shows(Request("generate", call.arguments)), *_OF_A_SERVER[call.method])
        elif len(prompts := call.arguments.get("prompts", ())) > 1:
            rows = prompts if self._origin.row is None else [prompts[self._origin.row]]
            alone = {self._shows(self._given("prompts", [row])) for row in rows}
            if alone == {False}:
                uneven = len(set(map(len, prompts))) > 1
                even = [rows[0], *(self._other_tokens(len(rows[0]), each) for each in range(1, len(prompts)))]
                padded = uneven and self._shows(self._given("prompts", even)) is False
                self._needed.append("a batch with padding" if padded else f"a batch of {len(prompts)} prompts")

    def _features(self) -> None:
        for name, setting in self._call.declared.items():
            if name in self._settings and setting.label:
                shown = self._shows(self._call.changed(**self._call.dropping(name)))
                self._record(shown, setting.label.format(self._settings[name]))
                self.settings += [name] * (shown is False)
            elif setting.path and name in self._first.settings:
                self._also.append(f"without {setting.label.format(self._first.settings[name])}")

    def _cache(self) -> None:
        builds_on_it = "cache" in self.settings or any(self._call.declared[name].path for name in self._settings)
        if self._call.method in ("generate", "search") and not builds_on_it:
            self._record(
                self._shows(self._call.changed(cache=None), cache=False), "the KV cache", "without the KV cache"
            )

    def _kernel(self) -> None:
        kernel, trace = self._settings.get("attention"), self._origin.trace
        if kernel or (trace and trace.default_attention == "sdpa"):
            shown = self._shows(self._call.changed(attention="eager"))
            if kernel == HUB:
                self._record(shown, "the hub kernels", "without the hub kernels")
            else:
                self._record(shown, f"the {kernel} kernel" if kernel else "sdpa attention", "with eager attention")

    def _lengths(self) -> None:
        measure = self._origin.measure
        if measure and measure.kind.endswith("/median"):  # it is the judge that needs the positions
            return
        tokens, first = _only_sequence(self._call), _only_sequence(self._first)
        if tokens:
            noun = "an input" if self._call.method == "prefill" else "a prompt"
            others = (self._shows(self._with_sequence(self._other_tokens(len(tokens), each))) for each in range(3))
            other = next((shown for shown in others if shown is not False), False)
            if other is False:
                self._needed.append(f"{noun} with these tokens")
            elif other and len(tokens) > 1 and self._shows(self._with_sequence(tokens[:-1])) is False:
                longer = self._with_sequence([*tokens, tokens[-1]])
                self._needed.append(f"{noun} of {self._count(len(tokens), len(first), longer)} tokens")
            elif (half := len(tokens) // 2) > 1 and self._shows(self._with_sequence(tokens[:half])) is False:
                self._needed.append(f"{noun} of more than {half:,} tokens")
        count = self._settings.get("new_tokens", 1)
        if count > 1 and self._shows(self._call.changed(new_tokens=count - 1)) is False:
            longer = self._call.changed(new_tokens=count + 1)
            self._needed.append(f"{self._count(count, self._first.settings['new_tokens'], longer)} new tokens")

    def _count(self, least: int, at_first: int, larger: Request) -> str:
        return f"{least:,} or more" if at_first > least or self._shows(larger) else f"{least:,}"

    def _other_dtypes(self, dtype: str) -> None:
        for other in (each for each in DTYPES if each != dtype):
            shown = self._shows(self._call, dtype=other)
            if shown:
                self.dtypes.append(other)
            elif shown is False and other == "float32":  # a higher floor can hide a fault, and a lower one cannot
                self._needed.append("less precision than float32")

    def _given(self, name: str, value: object) -> Request:
        return Request(self._call.method, self._call.arguments | {name: value})

    def _with_sequence(self, tokens: Sequence[int]) -> Request:
        return self._given("tokens", tokens) if self._call.method == "prefill" else self._given("prompts", [tokens])


def as_greedy(settings: Decoding) -> Greedy:
    """Plain greedy decoding, with the settings that all ways of decoding share."""
    return Greedy(**{each.name: getattr(settings, each.name) for each in fields(Decoding)})


def _only_sequence(call: Request) -> Sequence[int]:
    prompts = call.arguments.get("prompts", [call.arguments.get("tokens", ())])
    return prompts[0] if len(prompts) == 1 else ()


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
