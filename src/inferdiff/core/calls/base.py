"""What all kinds of call share: how one runs, how it is stored, and how its settings change."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import msgspec

from inferdiff.core.prompt import Prompt
from inferdiff.core.settings import Setting, Settings

FolderOf = Callable[[Literal["tokenizer", "adapter"]], Path]
"""Gives the folder in which a run has its model's tokenizer or its LoRA adapter."""

KINDS: dict[str, type[Call]] = {}
"""Every kind of call, by the name of its method."""
_annotations_of: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class Call:
    """One request to an engine. A subclass names the engine's method, and its fields are that method's arguments.

    A field whose type is a ``Prompt``, or a tuple of prompts, is shrunk as such. The call's settings are the fields of
    its ``settings``. If it has no such field, they are its own fields that have a default.
    """

    method: ClassVar[str]
    """The engine's method. Results store the call under this name, so it must never change."""
    is_plain: ClassVar[bool] = False
    """Whether it takes the engine's ordinary path, unless a setting selects another. Any other call is a feature in
    itself, and a report keeps its wrong scores apart from those of the ordinary path."""

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            KINDS[cls.method] = cls

    @classmethod
    def of(cls, *arguments: Any, **keywords: Any) -> Self:
        """The call for these arguments of the engine's method, in which prompts may be plain lists and strings."""
        values = inspect.signature(cls).bind(*arguments, **keywords).arguments
        for name, annotation in _prompt_fields(cls).items():
            if typing.get_origin(annotation) is tuple:
                prompt_class = typing.get_args(annotation)[0]
                values[name] = tuple(map(prompt_class.of, values[name]))
            else:
                values[name] = annotation.of(values[name])
        return cls(**values)

    # Running it

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the engine's method, in its order. Prompts are plain lists and strings."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {name: _to_json(values[name]) for name in self.prompt_fields}

    def run(self, engine: Any) -> Any:
        return getattr(engine, self.method)(*self.arguments.values())

    def rows(self, result: Any) -> list[list[Any]]:
        """The outputs in a result, with one row for each prompt. By default each prompt has one output."""
        if self.batch_field is None:
            return [[result]]
        return [[output] for output in result]

    # Its prompts

    @property
    def prompt_fields(self) -> list[str]:
        """The names of the fields that hold a prompt or several."""
        return list(_prompt_fields(type(self)))

    @property
    def batch_field(self) -> str | None:
        """The name of the field that holds several prompts, if there is one."""
        return next((name for name in self.prompt_fields if not isinstance(getattr(self, name), Prompt)), None)

    @property
    def all_prompts(self) -> list[Prompt]:
        prompts: list[Prompt] = []
        for name in self.prompt_fields:
            value = getattr(self, name)
            prompts += [value] if isinstance(value, Prompt) else value
        return prompts

    def with_arguments(self, **changes: Any) -> Self:
        """The same call with other values for these fields."""
        return self.of(**self.arguments | changes)

    # Its settings

    @classmethod
    def declared_settings(cls) -> dict[str, Setting]:
        """Every setting that this kind of call has."""
        if settings_class := _annotations_of(cls).get("settings"):
            return dict(settings_class.declared())
        return {field.name: Setting.of(field) for field in fields(cls) if field.default is not MISSING}

    @functools.cached_property
    def declared(self) -> dict[str, Setting]:
        return self.declared_settings()

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that are not at their neutral values."""
        holder = getattr(self, "settings", self)
        values = {name: getattr(holder, name) for name in self.declared}
        return {name: value for name, value in values.items() if value != self.declared[name].neutral}

    @property
    def keeps_its_settings(self) -> bool:
        """Whether shrinking must leave all settings alone, since the call can be judged only with these."""
        return False

    def dropping(self, name: str) -> dict[str, Any]:
        """The changes that switch a setting off: its neutral value, and those of the settings that build on it."""
        changes = {name: _to_json(self.declared[name].neutral)}
        for dependent in self.chosen:
            if self.declared[dependent].builds_on == name:
                changes |= self.dropping(dependent)
        return changes

    def changed(self, **changes: Any) -> Self:
        """The same call with other settings. A setting that this kind of call lacks is ignored."""
        values = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in changes.items()
            if name in self.declared
        }
        if settings := getattr(self, "settings", None):
            return self.with_arguments(settings=replace(settings, **values))
        return replace(self, **values)

    def simplified(self, changes: Mapping[str, Any]) -> Self:
        """The call with the changes that shrinking asks for. None switches a setting on or raises a count."""
        chosen = self.chosen
        simpler = {}
        for name in changes.keys() & chosen.keys():
            is_a_count = self.declared[name].least is not None
            simpler[name] = min(changes[name], chosen[name]) if is_a_count else changes[name]
        return self.changed(**simpler)

    # Storing it

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "arguments": _to_json(self.arguments)}

    def relocated(self, folder_of: FolderOf) -> Self:
        """The call with this run's folders, in place of those of the run that stored it, which may be gone."""
        return self

    @staticmethod
    def from_json(stored: Any) -> Call:
        """Raises ``ValueError`` if ``stored`` is not what ``to_json`` gives for a known kind of call."""
        envelope = msgspec.convert(stored, _Stored)
        if envelope.method not in KINDS:
            raise ValueError(f"there is no call named {envelope.method!r}")
        call = msgspec.convert(envelope.arguments, KINDS[envelope.method], dec_hook=_from_json)
        # msgspec skips unknown keys. A call that has lost a setting could pass although its fault is still there.
        if hasattr(call, "settings"):
            unknown = envelope.arguments["settings"].keys() - call.declared.keys() - {"type"}
            if unknown:
                raise ValueError(f"{envelope.method} has no setting named {min(unknown)!r}")
        return call


@dataclass
class _Stored:
    method: str
    arguments: dict[str, Any]


def every_setting() -> dict[str, Setting]:
    """The settings of all kinds of call, by name."""
    return {name: setting for kind in KINDS.values() for name, setting in kind.declared_settings().items()}


def _prompt_fields(kind: type[Call]) -> dict[str, Any]:
    """The annotation of each field that holds a prompt or a tuple of them."""
    annotations = _annotations_of(kind)
    prompt_fields = {}
    for field in fields(kind):
        annotation = annotations[field.name]
        item = typing.get_args(annotation)[0] if typing.get_origin(annotation) is tuple else annotation
        if typing.get_origin(item) is None and isinstance(item, type) and issubclass(item, Prompt):
            prompt_fields[field.name] = annotation
    return prompt_fields


def _from_json(cls: type[Prompt | Path], data: Any) -> Prompt | Path:
    """A value of a type that msgspec does not know."""
    return cls(data) if issubclass(cls, Path) else cls.of(data)


def _to_json(value: Any) -> Any:
    if isinstance(value, Prompt):
        return value.plain()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Settings):
        return {"type": type(value).__name__, **_to_json(value.chosen())}
    if is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return value
