"""See what enters and leaves each module of a model, pass by pass."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from inferdiff.core.activations import Site, Visit
from inferdiff.engines.transformers import releases


@dataclass
class Seen:
    """One pass of the encoder, or of the rest of the model."""

    encoder: bool
    ids: list[list[int]] = field(default_factory=list)
    cached: int = 0
    values: dict[Site, Any] = field(default_factory=dict)
    visits: Counter[str] = field(default_factory=Counter)


class Watcher:
    def __init__(self, model: Any, keep: Callable[[Site, torch.Tensor, Seen], Any], *, rewinds: bool = False) -> None:
        """``keep`` gives what to remember of a tensor, or ``None``. ``rewinds`` asks the cache for its length."""
        self._model = model
        self._encoder = model.get_encoder() if model.config.is_encoder_decoder else None
        self._keep = keep
        self._rewinds = rewinds
        self._open: list[Seen] = []
        self.inside: list[Visit] = []
        """The modules that are running, the outermost first. After an error: those that it passed through."""
        self.passes: list[Seen] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[Watcher]:
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if ".experts." in name:  # each gets its own share of the tokens
                    continue
                # Outside of other hooks, whose work counts as the module's. Closures, since a model may be copied.
                enter = module.register_forward_pre_hook(
                    lambda *call, name=name: self._enter(name, *call), with_kwargs=True, prepend=True
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(lambda *call: self._leave(*call)))
            yield self

    def _enter(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self._model or module is self._encoder:
            self._open.append(Seen(True) if module is self._encoder else self._fed(kwargs))
            self.passes.append(self._open[-1])
        if self._open:
            seen = self._open[-1]
            self.inside.append(Visit(name, seen.visits[name], seen.encoder))
            seen.visits[name] += 1
            self._note(None, args[0] if args else kwargs.get("hidden_states"))

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        if self._open:
            for index, part in enumerate(_parts_of(output)):
                self._note(index, part)
            self.inside.pop()
            if module is self._model or module is self._encoder:
                self._open.pop()

    def _fed(self, kwargs: dict[str, Any]) -> Seen:
        ids = kwargs["decoder_input_ids" if self._encoder is not None else "input_ids"].tolist()
        return Seen(False, ids, releases.cached_length(releases.cache_in(kwargs)) if self._rewinds else 0)

    def _note(self, output: int | None, value: Any) -> None:
        with torch._C.DisableTorchFunction():  # the reference rounds or widens all that it sees
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                site = Site(self.inside[-1], output)
                seen = self._open[-1]
                kept = self._keep(site, value, seen)
                if kept is not None:
                    seen.values[site] = kept


def _parts_of(output: Any) -> Iterable[Any]:
    if isinstance(output, Mapping):
        return output.values()
    return output if isinstance(output, tuple | list) else [output]
