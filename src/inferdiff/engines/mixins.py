"""What only some engines have. A plug-in inherits from the mixins that apply, and callers ask with ``isinstance``."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from inferdiff.core.errors import UsageError
from inferdiff.core.interfaces import Engine, Tokenizer
from inferdiff.core.listed_scores import Baseline
from inferdiff.core.loaded_config import LoadedConfig
from inferdiff.core.options import Options
from inferdiff.core.tape import Tape
from inferdiff.core.traffic import Traffic
from inferdiff.engines.capabilities import FOLDER_TOKENIZER, capabilities
from inferdiff.engines.commands import Commands
from inferdiff.engines.hosts import Host
from inferdiff.engines.plugin import CHECKPOINT, EnginePlugin, Load, Support
from inferdiff.inputs.effort import Effort
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import Scheme, split_name
from inferdiff.models.text import Text
from inferdiff.worker import environments

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

Find = Callable[[str], "ModelFiles"]
"""Resolves the name of a checkpoint."""


# Formats


class OwnsFormat(EnginePlugin):
    """The default engine for the models in ``formats[0]``, which it recognises and opens."""

    @abstractmethod
    def owns(self, name: Name) -> bool:
        """Whether the name is of a model in its own format."""

    @abstractmethod
    def open(self, name: Name, find: Find) -> Artifact: ...

    def check_reference(self, reference: str, its_owner: EnginePlugin) -> None:
        """Refuse a reference that a model in its format cannot be compared with."""
        if its_owner.formats[0] == CHECKPOINT:
            return
        message = f"The reference must be an unquantized transformers model; {reference} is for {its_owner.title}."
        if self.formats[0] == CHECKPOINT:
            message += " Name the original first."
        raise UsageError(message)


class Converts(OwnsFormat):
    """Runs a checkpoint by converting it to its own format. It lists ``CHECKPOINT`` among its ``formats``."""

    converts_each_dtype = False
    """Whether the converted files depend on the dtype."""

    @abstractmethod
    def convert(self, files: ModelFiles, dtype: str) -> Artifact: ...


class Quantizes(OwnsFormat):
    """Makes the models that are named ``MODEL::SCHEME``."""

    quantizes: tuple[str, ...]
    """The methods of its schemes."""

    @abstractmethod
    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        """Quantize with the real library, once: the result is kept in the cache."""


# Engines that inferdiff loads


class RunsLocally(EnginePlugin):
    """Loads the model in a worker, or in the run's own process."""

    adapter: str
    """``module:class`` of its ``Engine``, which is built in a worker."""
    compares_tensors = True
    """Whether its format can ``compare_tensors``."""

    def support_for(self, model: str, options: Options) -> Support:
        offers = self.offers | {"converted"}
        _, scheme = split_name(model)
        if scheme:
            return Support((scheme.name,), offers, quantized=(scheme.name,))
        return Support(self.dtypes, offers)

    def folder_offers(self, name: Name) -> frozenset[str]:
        """What is compared of the tokenizer in a candidate's folder, for an engine that has none of its own."""
        return capabilities(f"{FOLDER_TOKENIZER} tokenizer chat_template hidden_tokens")

    def size_dtype(self, dtype: str) -> str:
        """The dtype that decides how much memory its weights take."""
        return dtype

    def load_engine(self, load: Load) -> Engine:
        engine: Engine = load.host.build(self.adapter, load.artifact.path.absolute(), load.device, load.dtype)
        return engine


class HasTorchModules(RunsLocally):
    """Runs a torch model with the modules that the reference has, so a diagnosis can compare them one by one."""


class RunsOriginals(HasTorchModules, OwnsFormat):
    """The library that checkpoints are written for, and that the reference runs on.

    Where a method takes a ``host``, the library's release in that worker does the reading, or else the run's own.
    """

    @abstractmethod
    def auto_tokenizer(self, folder: Path, host: Host | None) -> Any:
        """Its reading of an original's tokenizer."""

    @abstractmethod
    def folder_tokenizer(self, folder: Path, host: Host | None) -> Tokenizer:
        """The tokenizer that a folder's users get, with all the defaults that the folder's files set."""

    @abstractmethod
    def loaded_config(self, folder: Path, host: Host | None) -> LoadedConfig:
        """Its reading of a checkpoint's config.json."""

    @abstractmethod
    def context_of(self, folder: Path) -> int | None:
        """The most tokens that a checkpoint takes, from its config alone."""


class HasTokenizer(RunsLocally):
    """Has a tokenizer of its own, which is compared with the original's."""

    tokenizer: str
    """``module:class`` of its ``Tokenizer``, which is built in a worker."""

    def load_tokenizer(self, load: Load) -> Tokenizer:
        tokenizer: Tokenizer = load.host.build(self.tokenizer, load.artifact.path.absolute())
        return tokenizer


class ReadsOwnText(HasTokenizer):
    """For a model without an original, checks encode and decode their texts with the engine's tokenizer."""

    @abstractmethod
    def own_text(self, artifact: Artifact, tokenizer: Callable[[], Tokenizer]) -> Text | None:
        """The model's text, or ``None`` if its files have no real tokenizer."""


# Engines that answer from elsewhere


class RunsElsewhere(EnginePlugin):
    """Gives scores that another program computes, or has computed: a server, or a file."""

    @abstractmethod
    def check_options(self, options: Options) -> None:
        """Refuse what is wrong with the options that are meant for it. This is asked in every run."""

    def full_name(self, model: str, options: Options) -> str:
        """The name that the model has in results."""
        return model

    @abstractmethod
    def for_model(self, model: str, options: Options) -> Self:
        """The plug-in of one pairing: a new one, which keeps what it learns of that model."""


class HasNoFiles(RunsElsewhere, OwnsFormat):
    """Its model's files are out of reach, so the reference's files stand for them."""

    @abstractmethod
    def files_for(self, model: str, reference: str | None) -> str:
        """The name of the files that it is taken to run."""

    def original_for(self, model: str) -> str | None:
        """The name of the checkpoint that those files were made from, if they are others and it is known."""
        return None

    @abstractmethod
    def check_files(self, artifact: Artifact, reference: str | None) -> None:
        """Refuse files that cannot be what it runs."""


class OpensBaselines(RunsElsewhere):
    """Reads the scores that stand in for a model, in a run whose reference is a server or a file."""

    @abstractmethod
    def open_baseline(self, options: Options) -> Baseline:
        """The baseline that ``options.reference`` names. Nothing is read or sent before a check asks for it."""


class Serves(RunsElsewhere):
    """A live server, whose traffic is limited and counted."""

    after_another_start = "the server has been restarted since"
    """What it means that its ``start_mark`` has changed."""

    @abstractmethod
    def served_by(self) -> tuple[str, str] | None:
        """The engine behind a URL and its release, so that its known issues apply."""

    @abstractmethod
    def server_context(self) -> int | None:
        """The most tokens that it takes, if that is known before any check runs."""

    @abstractmethod
    def take_sent(self) -> Traffic | None:
        """What it was sent since the last call of this method."""

    @abstractmethod
    def note_reported(self, tags: Iterable[str]) -> None:
        """Learn that a finding with these tags is among the results. Later checks may go on past the same fault."""

    @abstractmethod
    def account(self) -> object:
        """All that it says of itself and its model, but for its address."""

    @abstractmethod
    def start_mark(self) -> object | None:
        """What changes if another program or other flags take its place, or ``None`` if nothing would show that."""

    @abstractmethod
    def spells_the_key(self, result: Any, text: Text) -> bool:
        """Whether the tokens in a call's result give the API key away. Its texts never do."""


class Replays(Serves):
    """A recording of a server, which stands in for that."""

    @abstractmethod
    def completed(self, options: Options, given: Collection[str]) -> Options:
        """The options of a run on a recording, with the recording's own in place of those that are not ``given``."""

    @property
    @abstractmethod
    def effort(self) -> Effort:
        """The sizes of the inputs that it was recorded with."""

    @abstractmethod
    def tape_of(self, check: str) -> Tape:
        """Raises ``NotRun`` if the check was not recorded."""


class StartsServer(Serves):
    """A server that inferdiff starts and stops."""

    commands: Commands | None = None
    """Starts it again with other flags. It is ``None`` until the first start."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the server for good, if it runs."""


class TakesCommands(StartsServer):
    """Starts a server from the user's own command."""

    @abstractmethod
    def reference_files(self, options: Options) -> str:
        """For completed options: the name of the files whose weights a reference model takes."""

    @abstractmethod
    def completed(self, options: Options) -> Options:
        """The options with the model that their command names, and with the reference that is chosen for it."""

    @abstractmethod
    def stored(self) -> dict[str, Any]:
        """What each result stores of the command."""


# Pinned builds


class HasPinnedBuilds(EnginePlugin):
    """``inferdiff worker`` can set it up, and the nightly job does so where it is not installed."""

    recipes: Mapping[str, environments.Recipe]
    """By name: ``NAME`` for where it is missing, ``NAME-cuda`` for a GPU, or ``NAME-KERNEL``."""
    nightly_models: tuple[str, ...] = ()
    """Default models of other engines that the nightly job also runs in this one."""

    def default_python(self, device: str) -> str | Path:
        """Where it is not installed, a pinned build that has been set up stands in, the best for the device first."""
        builds = [name for name in (self.name, f"{self.name}-cuda") if name in self.recipes]
        if device != "cpu":
            builds.reverse()
        if builds and not self.is_installed():
            for name in builds:
                if python := environments.existing(name, self.recipes[name]):
                    return python
        return super().default_python(device)

    @property
    def kernel_builds(self) -> dict[str, str]:
        """The kernels that only a pinned build may have, each with the name of that build."""
        names = {kernel: f"{self.name}-{kernel}" for kernel in self.kernels}
        return {kernel: name for kernel, name in names.items() if name in self.recipes}

    def stand_ins(self, device: str) -> list[tuple[str, str | None]]:
        """The device and the build of each of its parts of the nightly job, where it is not installed.

        ``None`` is the build that has the engine's own name.
        """
        return [(device, None)]

    def nightly_variables(self, python: str, device: str) -> dict[str, str]:
        """Defaults for the environment in which the nightly job runs it."""
        return {}
