"""A source of weights with other values laid over some of its tensors."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import torch

from inferdiff.core.trace import Floats
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, rows_of


class Overlay(WeightSource):
    """Changes the tensors in ``own`` as they are read. All others are those of ``base``."""

    def __init__(self, base: WeightSource) -> None:
        self.base = base
        self.folder = base.folder

    @property
    @abc.abstractmethod
    def own(self) -> Collection[str]:
        """The names whose values it changes."""

    @abc.abstractmethod
    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        """Some rows of one of those, on the CPU, so that they are the same for every device."""

    @cached_property
    def model(self) -> Any:
        return self.base.model

    @cached_property
    def changed(self) -> Collection[str]:
        return dict.fromkeys([*self.base.changed, *self.own]).keys()

    @property
    def names(self) -> Collection[str]:
        return self.base.names

    def check(self) -> None:
        self.base.check()
        self.own  # noqa: B018 (refuses what does not fit the base)

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        if name in self.own:
            return self.read_own(name, rows).to(device).contiguous()
        return self.base.read(name, rows, device)

    def stored_bytes(self, name: str) -> int:
        return self.base.stored_bytes(name)

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        self.base.read_ahead(name, rows)


class Converted(Overlay):
    """An original with the tensors of a converted file, where each of those can only be read whole."""

    def __init__(self, base: WeightSource, find: Callable[[], Mapping[str, Callable[[], Floats]]]) -> None:
        """``find`` gives a function for each tensor that the file has changed, which reads it."""
        super().__init__(base)
        self._readers = functools.cache(find)
        self._last_read = functools.lru_cache(maxsize=1)(self._whole)

    @property
    def own(self) -> Collection[str]:
        return self._readers().keys()

    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        return self._whole(name) if rows == ALL_ROWS else rows_of(self._last_read(name), rows).clone()

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        if name not in self.own:
            super().read_ahead(name, rows)

    def _whole(self, name: str) -> torch.Tensor:
        return torch.from_numpy(self._readers()[name]())
