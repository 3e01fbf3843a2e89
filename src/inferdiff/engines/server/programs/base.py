"""What inferdiff knows of one server program's command line."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from inferdiff.core.errors import UsageError
from inferdiff.core.launch import Change, Launch, Role, SamplerFlags, Setting, Use
from inferdiff.core.secrets import HIDDEN, names_a_secret
from inferdiff.engines.server.served import Served
from inferdiff.models import memory

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_FLAG = re.compile(r"--?[A-Za-z]\S*|--?[A-Za-z][\w.-]*=.*", re.DOTALL)
"""A value may start with a dash too, as a negative number does."""
_API_KEY = re.compile(r"api[-_]?keys?$", re.IGNORECASE)


@dataclass(frozen=True)
class Flags:
    """Flags or variables that share a role. In ``names``, commas part them, and each has its long name first."""

    role: Role
    names: str
    use: Use = Use.ANY
    lossless: str | None = None
    """A pattern for the values with which a lossy flag loses nothing."""
    slight: str | None = None
    """A pattern for the values with which it should cost hardly more than rounding."""

    @property
    def spellings(self) -> list[list[str]]:
        return [flag.split() for flag in self.names.split(",")]


class Program(ABC):
    """A subclass lists the program's flags, and says how it is run plainly. Any flag that it omits is ``UNKNOWN``."""

    title: str
    example: str
    """How its command starts."""
    entry_points: Sequence[str]
    """The words that name it in a command, as in "vllm serve". The first of each may be a path."""
    variable_prefixes: tuple[str, ...]
    """The starts of the environment variables that it reads."""
    flags: Sequence[Flags]
    plain: Mapping[str, str]
    """For each optimisation that may be on by default, in words: the setting that switches it off."""
    reordered: str = ""
    """Settings that only reorder or refine the sums of the plain run. How far they move its scores is the floor."""
    on_the_cpu: str = ""
    """The setting of ``plain`` that moves all weights into RAM."""
    sampler_names: Mapping[str, str] = {}
    """For each flag that sets one default of the sampler: the name of that setting in a ``Sampler``."""

    def __init__(self) -> None:
        self._table = {name: (names[0], row) for row in self.flags for names in row.spellings for name in names}

    @abstractmethod
    def model_of(self, launch: Launch) -> str | None:
        """The file, folder or hub id that the command loads, if it names one."""

    @abstractmethod
    def on_loopback(self, port: int) -> str:
        """The settings under which it listens on this port of loopback alone, sends no telemetry, and reports fully."""

    def shorter_context(self, served: Served, length: int) -> str | None:
        """The setting under which each request has this much room, if that takes less memory than it has now."""
        return None

    def longer_context(self, served: Served, launch: Launch, length: int) -> str | None:
        """The setting for a context of this length, if the command limits it to less."""
        return None

    def served_name(self, launch: Launch, asked: str | None) -> str | None:
        """The name to ask the server for, if it may list several. ``asked`` is the user's --served-model."""
        return asked

    def why_no_files(self, launch: Launch) -> str | None:
        """The reason, if only the server can find the files that ``model_of`` names."""
        return None

    def checked(self, launch: Launch) -> Launch:
        """The command as it was read, with what only the whole of it tells. Raises ``UsageError`` to refuse it."""
        return launch

    def known(self, served: Served, launch: Launch) -> Served:
        """The server's account of itself, completed with what only its command tells."""
        return served

    def long_name(self, name: str) -> str:
        """The name under which ``flags`` lists a flag or variable, or else its own."""
        return self._table[name][0] if name in self._table else name

    # Reading a command

    def read(self, words: Sequence[str]) -> Launch | None:
        """The command, with the variables that it would take from the environment. ``None`` if it is another's."""
        end = self.end_of_its_name(words)
        return None if end is None else self.checked(self._parse(words[:end], words[end:]))

    def knows(self, name: str) -> bool:
        return self.long_name(name) in self._table

    def end_of_its_name(self, words: Sequence[str]) -> int | None:
        """How many words of a command it takes to name this program, or ``None`` if they do not."""
        for start, word in enumerate(words):
            for first, *rest in map(str.split, self.entry_points):
                end = start + 1 + len(rest)
                if PurePath(word).name == first and list(words[start + 1 : end]) == rest:
                    return end
        return None

    def _parse(self, head: Sequence[str], tail: Sequence[str]) -> Launch:
        """The launch whose ``head`` names the program. A stored command's hidden secrets are left out."""
        assignments = [f"{name}={value}" for name, value in os.environ.items() if self.reads(name)]
        typed_assignments, program = _without_assignments(head)
        assignments += typed_assignments
        first_flag = next((index for index, word in enumerate(tail) if _FLAG.fullmatch(word)), len(tail))
        variables = {word.partition("=")[0]: self._setting([word]) for word in assignments}
        settings = [*variables.values(), *map(self._setting, self._grouped(tail[first_flag:]))]
        usable = tuple(setting for setting in settings if setting.values != (HIDDEN,))
        return Launch((*program, *tail[:first_flag]), usable)

    def reads(self, variable: str) -> bool:
        return variable.startswith(self.variable_prefixes)

    def settings(self, line: str) -> list[Setting]:
        """The settings in a line that has any variables first, and then flags."""
        words = shlex.split(line)
        variables = [word for word in words if _ASSIGNMENT.match(word)]
        flags = self._grouped(words[len(variables) :])
        return [*(self._setting([word]) for word in variables), *map(self._setting, flags)]

    def _grouped(self, words: Sequence[str]) -> Iterator[list[str]]:
        """Each flag with the words up to the next."""
        group: list[str] = []
        for word in words:
            may_be_a_key = len(group) == 1 and names_a_secret(self.long_name(group[0])) and not word.startswith("--")
            is_a_flag = _FLAG.fullmatch(word) and (word in self._table or not may_be_a_key)
            if group and is_a_flag:
                yield group
                group = []
            group.append(word)
        if group:
            yield group

    def _setting(self, words: Sequence[str]) -> Setting:
        typed_name = words[0].partition("=")[0]
        name = self.long_name(typed_name)
        setting = Setting(name, tuple(words), Role.UNKNOWN)
        if name not in self._table:
            if _API_KEY.search(name):
                return replace(setting, role=Role.ACCESS)
            is_of_the_system = setting.is_variable and not self.reads(typed_name)
            return replace(setting, role=Role.NEEDED) if is_of_the_system or names_a_secret(name) else setting
        _, row = self._table[name]
        values = " ".join(setting.values)
        if row.lossless and re.fullmatch(row.lossless, values, re.IGNORECASE):
            return replace(setting, role=Role.OPTIMISATION, use=row.use)
        loses_little = bool(row.slight and re.fullmatch(row.slight, values, re.IGNORECASE))
        return replace(setting, role=row.role, use=row.use, loses_little=loses_little)

    # Making it plain

    def changes(self, launch: Launch) -> list[Change]:
        """All the changes that make a command plain."""
        by_topic: dict[str, list[Setting]] = {}
        for setting in launch.settings:
            by_topic.setdefault(setting.topic, []).append(setting)
        changes = []
        for feature, line in self.plain.items():
            [off] = self.settings(line)
            typed = by_topic.pop(off.topic, [])
            is_off = bool(typed) and (typed[-1].name, typed[-1].values) == (off.name, off.values)
            if not is_off and not any(setting.role.is_kept for setting in typed):
                changes.append(Change(tuple(typed), off, feature))
        others = [Change(tuple(typed)) for typed in by_topic.values() if not typed[-1].role.is_kept]
        return [*others, *changes]

    def lacks_room(self, served: Served, launch: Launch) -> str | None:
        """The reason, if the command would hold in RAM weights that do not fit. It would page them in for hours."""
        is_on_the_cpu = any(launch.value_of(own.name) == own.values[0] for own in self.settings(self.on_the_cpu))
        if not served.size or not is_on_the_cpu:
            return None
        free = memory.free_bytes("cpu")
        if served.size <= free:
            return None
        return f"the weights of {served.size / 1e9:.3g} GB do not fit into the {free / 1e9:.3g} GB of free RAM"

    # Its sampler

    def sampler_flags(self, launch: Launch) -> SamplerFlags:
        """What the command says that a request gets which names no setting."""
        flags = {}
        for flag, name in self.sampler_names.items():
            with contextlib.suppress(ValueError):  # the flag is missing, or the server refuses its value
                flags[flag] = {name: sampler_value(name, launch.value_of(flag) or "")}
        return flags

    def without_unmodelled_samplers(self, launch: Launch) -> list[Change]:
        """The changes that take out the flags whose effect on a reply inferdiff could not tell from a fault."""
        return [Change((setting,)) for setting in launch.settings if setting.use == Use.UNMODELLED]


def sampler_value(name: str, typed: str | float) -> float:
    """A value as a ``Sampler`` holds it. Servers take a negative cut for none, and a negative temperature for 0."""
    value = float(typed) if name.endswith("penalty") else max(0.0, float(typed))
    return int(value) if name == "top_k" else value


def _without_assignments(head: Sequence[str]) -> tuple[list[str], list[str]]:
    """The variables that a command sets at its start or through env, and its other words up to the program's name."""
    assignments = []
    program: list[str] = []
    may_assign = True
    for word in head:
        if may_assign and _ASSIGNMENT.match(word):
            assignments.append(word)
        elif PurePath(word).name == "env" and (not program or not program[-1].startswith("-")):
            may_assign = True
        elif may_assign and word.startswith("-"):
            raise UsageError("In the launch command, env may only set variables, as in: env NAME=VALUE ...")
        else:
            program.append(word)
            may_assign = False
    return assignments, program
