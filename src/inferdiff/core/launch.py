"""A server's launch command as data: its settings, what each of them is for, and the changes that make it plainer."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from inferdiff.core.secrets import HIDDEN, names_a_secret, secrets_in, without_secrets

SamplerFlags = Mapping[str, Mapping[str, float]]
"""By each flag's long name: the settings of a ``Sampler`` that it gives a request which names none."""


class Role(StrEnum):
    """What a setting is for. That decides whether the plain run keeps it."""

    NEEDED = "needed"
    """Names the model, or limits what the server takes of the machine. Every command has it."""
    PARSING = "parsing"
    """Chooses how replies are parsed. The plain run keeps it."""
    TEMPLATE_OPTION = "template option"
    """Is passed on to the model's own chat template. The plain run keeps it."""
    ACCEPTED = "accepted"
    """The user accepts what it does to the model, so the plain run keeps it."""
    ACCESS = "access"
    """Says where and for whom the server listens. inferdiff leaves it out, and has the server listen on loopback."""
    CHANGES_MODEL = "changes the model"
    """Can make it another model than its files describe."""
    LOSSY = "lossy"
    """Gives up precision on purpose."""
    UNKNOWN = "unknown"
    OPTIMISATION = "optimisation"
    PLACEMENT = "placement"
    """Says which devices hold the model. A large model may not fit without it."""
    SAMPLER = "sampler"
    INERT = "inert"
    """Should not touch the model's output at all, as a flag for logging."""

    @property
    def is_kept(self) -> bool:
        """Whether the plain run has such a setting as the user typed it."""
        return self in (Role.NEEDED, Role.PARSING, Role.TEMPLATE_OPTION, Role.ACCEPTED, Role.ACCESS)


class Use(StrEnum):
    """What requests must do to exercise a setting. Each value continues "It takes"."""

    ANY = "any request"
    LOAD = "requests that overlap"
    CACHE = "a prompt that is found in the cache"
    OVERFLOW = "a reply that outgrows the context"
    CHAT = "a chat request"
    TOOLS = "a call of a tool"
    REASONING = "a reply with reasoning"
    SAMPLING = "sampling with the server's defaults"
    UNMODELLED = "a model of its sampler or constraint, which inferdiff lacks"
    """No check runs with such a setting, because its effect would look like a fault."""
    ADAPTER = "a request for a LoRA adapter"
    OTHER = "a kind of request that inferdiff does not send"


@dataclass(frozen=True)
class Setting:
    """One flag with its values, or one environment variable."""

    name: str
    """The flag's long name, or the variable's."""
    words: tuple[str, ...]
    """As typed. A variable is the one word NAME=VALUE."""
    role: Role
    use: Use = Use.ANY
    loses_little: bool = False
    """Whether a lossy setting keeps so many bits that it should cost hardly more than rounding."""

    @property
    def is_variable(self) -> bool:
        return not self.words[0].startswith("-")

    @property
    def topic(self) -> str:
        """What it decides. A flag has the same topic as its opposite."""
        return self.name.replace("--no-", "--", 1)

    @property
    def values(self) -> tuple[str, ...]:
        _, equals, attached = self.words[0].partition("=")
        return (attached, *self.words[1:]) if equals else self.words[1:]

    @property
    def secrets(self) -> list[str]:
        if names_a_secret(self.name) or names_a_secret(self.words[0].partition("=")[0]):
            return list(filter(None, self.values))
        return [secret for word in self.words for secret in secrets_in(word)]

    @property
    def shown(self) -> tuple[str, ...]:
        """Its words without any key or token."""
        if not (names_a_secret(self.name) and self.secrets):
            return without_secrets(self.words)
        name, equals, _ = self.words[0].partition("=")
        return (f"{name}={HIDDEN}",) if equals else (name, HIDDEN)

    def __str__(self) -> str:
        """As it is typed in a shell, without any key or token."""
        if not self.is_variable:
            return shlex.join(self.shown)
        name, _, value = self.shown[0].partition("=")
        return f"{name}={shlex.quote(value)}"


@dataclass(frozen=True)
class Change:
    """One step from a command towards its plain form: it drops a setting, replaces one, or switches a default off."""

    removed: tuple[Setting, ...] = ()
    """The user's settings of one topic. There is none if the change is to a default."""
    added: Setting | None = None
    feature: str | None = None
    """What ``added`` switches off, in words."""
    takes_room: bool = False
    """Whether it is known to need more memory. A plain run that does not start does without it first."""

    @property
    def setting(self) -> Setting:
        """The user's setting, or else the one that switches the default off."""
        setting = self.removed[-1] if self.removed else self.added
        assert setting is not None
        return setting

    @property
    def role(self) -> Role:
        return self.setting.role

    @property
    def what(self) -> str:
        """What the command has without this change, for a sentence."""
        if self.removed:
            return " ".join(map(str, self.removed))
        return f"{self.feature}, which is on by default"

    @property
    def how(self) -> str:
        """The edit to a command, for a sentence."""
        if not self.added:
            return f"without {self.what}"
        return f"with {self.added} in place of {self.what}" if self.removed else f"with {self.added}"


@dataclass(frozen=True)
class Launch:
    """A command that starts a server. As text it is a line for a shell, without any key or token."""

    program: tuple[str, ...]
    """The words before the first flag, with any wrapper such as ``numactl``."""
    settings: tuple[Setting, ...]

    @property
    def arguments(self) -> list[str]:
        """The words to run."""
        return [*self.program, *(word for flag in self._flags for word in flag.words)]

    @property
    def variables(self) -> dict[str, str]:
        return {setting.words[0].partition("=")[0]: setting.values[0] for setting in self._variables}

    @property
    def shown(self) -> list[str]:
        """All its words, the variables first, without any key or token."""
        variables = [variable.shown[0] for variable in self._variables]
        return [*variables, *without_secrets(self.program), *(word for flag in self._flags for word in flag.shown)]

    @property
    def secrets(self) -> list[str]:
        hidden_words = [word for word in self.program if word not in without_secrets(self.program)]
        return [*hidden_words, *(secret for setting in self.settings for secret in setting.secrets)]

    @property
    def shifts_its_context(self) -> bool:
        return any(setting.use == Use.OVERFLOW for setting in self.settings)

    def value_of(self, *names: str) -> str | None:
        """The value that the last of these settings gives. A flag counts before a variable."""
        for setting in reversed([*self._variables, *self._flags]):
            if setting.name in names and setting.values:
                return setting.values[0]
        return None

    def having(self, *roles: Role) -> list[Setting]:
        return [setting for setting in self.settings if setting.role in roles]

    def keeping(self, settings: Iterable[Setting]) -> Launch:
        """The command with only these of its settings."""
        kept = set(settings)
        return replace(self, settings=tuple(setting for setting in self.settings if setting in kept))

    def changed(self, changes: Iterable[Change]) -> Launch:
        """The command with these changes. A new setting stands where the one that it replaces stood."""
        launch = self
        for change in changes:
            launch = launch.keeping(set(launch.settings) - set(change.removed[:-1]))
            if change.added:
                launch = launch.with_settings([change.added])
            else:
                launch = launch.keeping(set(launch.settings) - set(change.removed))
        return launch

    def with_settings(self, settings: Iterable[Setting]) -> Launch:
        """The command with these settings, in place of any that it has on the same topics."""
        new = {setting.topic: setting for setting in settings}
        merged = [new.get(setting.topic, setting) for setting in self.settings]
        return replace(self, settings=tuple(dict.fromkeys([*merged, *new.values()])))

    @property
    def _flags(self) -> list[Setting]:
        return [setting for setting in self.settings if not setting.is_variable]

    @property
    def _variables(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.is_variable]

    def __str__(self) -> str:
        program = shlex.join(without_secrets(self.program))
        return " ".join([*map(str, self._variables), program, *map(str, self._flags)])
