"""Which settings a finding needs. Each claim rests on a call that differs from the failing one in that setting."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Protocol

from inferdiff.core.budget import OutOfTime
from inferdiff.core.calls import Call, Converse, Crowd, Generate, Reuse, Score, Search, Stream, TokenCall
from inferdiff.core.kernels import HUB
from inferdiff.core.options import DTYPES
from inferdiff.core.recorder import Origin
from inferdiff.core.trace import Decoding, Greedy


class Shows(Protocol):
    def __call__(self, call: Call, *, cache: bool = True, dtype: str | None = None) -> bool | None:
        """Whether the fault shows. ``None`` if the call did not run, failed in another way, or came close."""


class Needs:
    """Runs the experiments for one finding, and words their outcome as a sentence."""

    def __init__(
        self, origin: Origin, first: Call, shows: Shows, other_tokens: Callable[[int, int], list[int]]
    ) -> None:
        """``first`` showed the fault before it was shrunk. ``other_tokens`` takes a length and a variant."""
        self._origin = origin
        self._call = origin.call
        self._first = first
        self._chosen = origin.call.chosen
        self._shows = shows
        self._other_tokens = other_tokens
        self._needed: list[str] = []
        """What the fault went away without, in words."""
        self._also: list[str] = []
        """The variations in which it still showed, in words."""
        self.settings: list[str] = []
        """The settings with a label that the fault was seen to need."""
        self.dtypes: list[str] = []
        """All dtypes in which the fault was seen to show, the finding's own first."""

    def sentence(self, dtype: str) -> str | None:
        """Run as many experiments as the budget allows. Returns ``None`` if none of them told anything."""
        self.dtypes = [dtype]
        experiments = [self._features]
        if isinstance(self._call, TokenCall):
            experiments = [self._beams, self._context, self._features, self._cache, self._kernel, self._lengths]
        with contextlib.suppress(OutOfTime):
            for experiment in experiments:
                experiment()
            self._other_dtypes(dtype)
        if set(self.dtypes) >= set(DTYPES):
            also = [*self._also, "in any dtype"]
        else:
            also = [*self._also, *(f"in {other}" for other in self.dtypes[1:])]
        if not self._needed and not also:
            return None
        sentence = "No setting that was tried avoids the fault."
        if self._needed:
            sentence = f"The fault needs {_listed(self._needed)}."
        if also:
            sentence += f" It also shows {_listed(also)}."
        return sentence

    def _record(self, shown: bool | None, needed: str, also: str | None = None) -> None:
        if shown is False:
            self._needed.append(needed)
        elif shown and also:
            self._also.append(also)

    def _beams(self) -> None:
        call = self._call
        if not isinstance(call, Search):
            return
        width = call.settings.width
        if width > 1 and self._shows(call.changed(width=width - 1)) is False:
            count = self._count(width, self._first.chosen["width"], call.changed(width=width + 1))
            self._needed.append(f"{count} beams")
        else:
            greedy = Generate(call.prompts, as_greedy(call.settings))
            self._record(self._shows(greedy), "beam search", "without beams")

    def _context(self) -> None:
        """Try the wrong output's prompt without the others: from an empty cache, in a plain request, or alone."""
        call = self._call
        trace = self._origin.trace
        if isinstance(call, Converse | Reuse) and trace:
            needed = "the KV cache of the turn before" if isinstance(call, Converse) else "a reused prefix"
            self._record(self._shows(Generate.of([trace.prompt], trace.settings)), needed, "with an empty KV cache")
        elif isinstance(call, Stream):
            self._record(self._shows(Generate(call.prompts, call.settings)), "streaming", "without streaming")
        elif isinstance(call, Crowd):
            shown = self._shows(Generate(call.prompts, call.settings))
            self._record(shown, "concurrent requests", "in a single request")
        elif len(prompts := getattr(call, "prompts", ())) > 1:
            self._batch(prompts)

    def _batch(self, prompts: Sequence[Sequence[int]]) -> None:
        suspects = prompts if self._origin.row is None else [prompts[self._origin.row]]
        shown_alone = {self._shows(self._call.with_arguments(prompts=[prompt])) for prompt in suspects}
        if shown_alone != {False}:
            return
        is_uneven = len(set(map(len, prompts))) > 1
        fillers = [self._other_tokens(len(suspects[0]), variant) for variant in range(1, len(prompts))]
        if is_uneven and self._shows(self._call.with_arguments(prompts=[suspects[0], *fillers])) is False:
            self._needed.append("a batch with padding")
        else:
            self._needed.append(f"a batch of {len(prompts)} prompts")

    def _features(self) -> None:
        for name, setting in self._call.declared.items():
            if name in self._chosen and setting.label:
                shown = self._shows(self._call.changed(**self._call.dropping(name)))
                self._record(shown, setting.label.format(self._chosen[name]))
                if shown is False:
                    self.settings.append(name)
            elif setting.path and name in self._first.chosen:
                self._also.append(f"without {setting.label.format(self._first.chosen[name])}")

    def _cache(self) -> None:
        builds_on_it = "cache" in self.settings or any(self._call.declared[name].path for name in self._chosen)
        if isinstance(self._call, Generate | Search) and not builds_on_it:
            shown = self._shows(self._call.changed(cache=None), cache=False)
            self._record(shown, "the KV cache", "without the KV cache")

    def _kernel(self) -> None:
        kernel = self._chosen.get("attention")
        trace = self._origin.trace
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
        if tokens := _only_prompt(self._call):
            self._prompt_length(tokens)
        new_tokens = self._chosen.get("new_tokens", 1)
        if new_tokens > 1 and self._shows(self._call.changed(new_tokens=new_tokens - 1)) is False:
            longer = self._call.changed(new_tokens=new_tokens + 1)
            self._needed.append(f"{self._count(new_tokens, self._first.chosen['new_tokens'], longer)} new tokens")

    def _prompt_length(self, tokens: Sequence[int]) -> None:
        noun = "an input" if isinstance(self._call, Score) else "a prompt"
        tries = (self._shows(self._with_prompt(self._other_tokens(len(tokens), variant))) for variant in range(3))
        shown_with_others = next((shown for shown in tries if shown is not False), False)
        half = len(tokens) // 2
        if shown_with_others is False:
            self._needed.append(f"{noun} with these tokens")
        elif shown_with_others and len(tokens) > 1 and self._shows(self._with_prompt(tokens[:-1])) is False:
            longer = self._with_prompt([*tokens, tokens[-1]])
            self._needed.append(f"{noun} of {self._count(len(tokens), len(_only_prompt(self._first)), longer)} tokens")
        elif half > 1 and self._shows(self._with_prompt(tokens[:half])) is False:
            self._needed.append(f"{noun} of more than {half:,} tokens")

    def _count(self, least: int, at_first: int, larger: Call) -> str:
        """The least count that shows the fault, with "or more" if a larger one does too."""
        return f"{least:,} or more" if at_first > least or self._shows(larger) else f"{least:,}"

    def _other_dtypes(self, own: str) -> None:
        for dtype in DTYPES:
            if dtype == own:
                continue
            shown = self._shows(self._call, dtype=dtype)
            if shown:
                self.dtypes.append(dtype)
            elif shown is False and dtype == "float32":  # a higher floor can hide a fault, and a lower one cannot
                self._needed.append("less precision than float32")

    def _with_prompt(self, tokens: Sequence[int]) -> Call:
        if isinstance(self._call, Score):
            return self._call.with_arguments(tokens=tokens)
        return self._call.with_arguments(prompts=[tokens])


def as_greedy(settings: Decoding) -> Greedy:
    """Plain greedy decoding, with the settings that all ways of decoding share."""
    return Greedy(**{field.name: getattr(settings, field.name) for field in fields(Decoding)})


def _only_prompt(call: Call) -> Sequence[int]:
    """The tokens of a call that has one independent prompt, or else none."""
    if isinstance(call, Score):
        return call.tokens
    prompts: Sequence[Sequence[int]] = getattr(call, "prompts", ())
    return prompts[0] if len(prompts) == 1 else ()


def _listed(words: Sequence[str]) -> str:
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"
