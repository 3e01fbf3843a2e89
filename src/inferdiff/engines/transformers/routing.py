"""Watch or dictate the choices of a mixture of experts' routers.

Rounding can flip a router between two tied experts, which moves the logits far more than rounding does. So the
candidate's choices are recorded, the reference follows them, and the judge confirms that each choice was a tie.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import UNSEEN

_BEST = {"dim": -1, "keepdim": True}
"""A ``max`` with these arguments is a top-1 selection."""


class Routers(TorchFunctionMode):
    """Sees each top-k selection inside a block of experts, in the order in which they are made."""

    def __init__(self, follow: Sequence[torch.Tensor] | None = None) -> None:
        super().__init__()
        self._follow = follow
        self._nesting = [False]
        self._by_max = False
        self._ratio: tuple[Any, ...] = ()
        self.scores: list[torch.Tensor] = []
        self.chosen: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) or (func is torch.Tensor.max and kwargs == _BEST):
            scores = args[0]
            if result.indices.shape[:-1] != scores.shape[:-1]:
                return result
            self._by_max = func is torch.Tensor.max
            chosen = self._choice(scores, result.indices)
            return result if self._follow is None else type(result)((scores.gather(-1, chosen), chosen))
        if self._by_max and func in (torch.Tensor.div, torch.Tensor.__truediv__) and torch.is_tensor(args[1]):
            self._ratio = args
        if self._by_max and func in (torch.Tensor.gt, torch.Tensor.__gt__) and isinstance(args[1], float):
            # PhiMoE then leaves out the experts beyond a threshold, and rounding flips that as it flips a tie.
            # It compares a ratio, which is undone here: a divisor near zero would make any rounding look large.
            above, below = self._ratio or (args[0], torch.ones_like(args[0]))
            sides = torch.stack([args[1] * below, above], dim=-1)
            return self._choice(sides, result.long()[..., None])[..., 0].bool()
        return result

    def _choice(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Record a router's choice, and return it. When following, the choice that was given takes its place."""
        if self._follow is not None:
            index = len(self.chosen)
            if index >= len(self._follow) or self._follow[index].numel() != chosen.numel():
                raise NotRun("the reference cannot follow this model's routing")
            given = self._follow[index].reshape(chosen.shape).to(chosen.device)
            chosen = torch.where(given == UNSEEN, chosen, given)
        self.scores.append(scores.reshape(-1, scores.shape[-1]).clone())
        self.chosen.append(chosen.reshape(-1, chosen.shape[-1]).clone())
        return chosen

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Watch inside each block of experts, except within the experts themselves: that would only cost time."""
        with contextlib.ExitStack() as hooks:
            for block in model.modules():
                if any("expert" in name or "router" in name for name in block._modules):
                    self._hook(hooks, block, watch=True)
                    if (experts := block._modules.get("experts")) is not None:
                        self._hook(hooks, experts, watch=False)
            hooks.callback(self._switch, [False])  # an error skips the hooks that would
            yield

    def _hook(self, hooks: contextlib.ExitStack, module: Any, *, watch: bool) -> None:
        hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._switch([*self._nesting, watch])))
        hooks.enter_context(module.register_forward_hook(lambda *_: self._switch(self._nesting[:-1])))

    def _switch(self, nesting: list[bool]) -> None:
        """Enter or leave this mode. ``nesting`` says of each open module whether it is watched, the innermost last."""
        was_watching = self._nesting[-1]
        self._nesting = nesting
        if nesting[-1] and not was_watching:
            self.__enter__()
        elif was_watching and not nesting[-1]:
            self.__exit__(None, None, None)
