"""An engine's part of a finding's script: a folder of Jinja templates, which its plug-in names as ``script``.

A script is three templates in a row, each a file ``NAME.py.j2`` of plain Python:

1. ``model`` loads the model whose path is in ``MODEL``.
2. The template that has the name of the call's ``method`` makes the call. ``call`` holds its arguments, and ``row`` is
   the index of the prompt that went wrong. It leaves its output in the variables that the assertion reads.
3. The assertion exits 0 or 1. Those that all engines share are in ``script_templates/``.

========================================  ======================================================================
A greedy call or one pass leaves          ``tokens``, and ``logits`` with a row for each token or ``logprobs``
A beam search leaves                      ``beams``, a list of tokens for each beam, and their ``scores``
Any other call leaves                     ``actual``, which is compared with the finding's ``expected_output``
========================================  ======================================================================

``{{ value }}`` writes a Python literal, so no user's text can become code. ``{{ value | data("name") }}`` moves a long
value to the JSON file beside the script, and ``{{ value | code }}`` writes a name. Imports may stand anywhere: they
move to the top. A finding whose call has no template gets a script that replays it through inferdiff.

An engine that needs more than templates defines a subclass of ``Script``, named ``Script``, in that package.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding
from inferdiff.core.trace import Rescored, Trace
from inferdiff.judge.floor import Floor

SUFFIX = ".py.j2"
_SHARED_TEMPLATES = Path(__file__).with_name("script_templates")


class NeedsInferdiff(Exception):
    """No standalone script can show this finding. The message completes "This script needs inferdiff, because"."""


@dataclass(frozen=True)
class Assertion:
    """The last part of a script, which tells whether the bug is there."""

    template: str
    expected: dict[str, Any] = field(default_factory=dict)
    """JSON data, which the template reads as ``expected``."""
    fits_any_model: bool = False
    """Whether it holds no values that are right for one model only."""


@dataclass(frozen=True)
class Steps:
    """What a script does. It travels in the finding's result, so it is all JSON data."""

    method: str
    """The template that makes the call."""
    arguments: dict[str, Any]
    assertion: Assertion | None
    """``None`` for a crash, where the call itself is the test."""
    row: int = 0
    setup: str | None = "model"
    """The template that comes before the call."""


@dataclass(frozen=True)
class Loaded:
    """The model of a finding, while it is still loaded."""

    name: str
    plugin: Any
    file: Any
    """The artifact that the engine runs."""
    original: Any
    """The checkpoint that it is compared with, if there is one."""
    is_made: bool
    """Whether inferdiff converted or quantized the file, for an engine in its own interpreter."""
    release: str | None
    text: Callable[[], Any]
    engine: Callable[[], Any]
    apply_to_engine: Callable[..., Any]
    """Calls ``module:function`` of the engines on the adapter itself, for what is no call of the recorder."""
    rescore: Callable[[Trace], tuple[Rescored, Floor]]
    """The reference's scores and their noise floor, for as many of the tokens as one pass can follow."""


class Script:
    """What an engine's templates need to know. It runs in inferdiff's own process, which may lack the engine."""

    model_argument = "a path"
    """What ``MODEL`` is, for the script's line on its usage."""
    settings: tuple[str, ...] | None = None
    """The settings that its templates pass on, unless that is all. A call with any other gets no standalone script."""
    imports_the_engine = True
    """Whether its scripts must run under the engine's interpreter."""

    def __init__(self, folder: Path) -> None:
        subclasses = [cls for cls in type(self).__mro__ if cls not in (Script, object)]
        inherited = [Path(inspect.getfile(cls)).parent for cls in subclasses]
        self.folders = list(dict.fromkeys([folder, *inherited, _SHARED_TEMPLATES]))
        """Where a template is looked for. A subclass of another engine's ``Script`` also gets its templates."""

    @staticmethod
    def of(package: str) -> Script:
        """The script part in the package of this dotted name."""
        module = importlib.import_module(package)
        script_class: type[Script] = getattr(module, "Script", Script)
        return script_class(Path(inspect.getfile(module)).parent)

    def has_template(self, name: str) -> bool:
        return any((folder / f"{name}{SUFFIX}").is_file() for folder in self.folders)

    def model_of(self, loaded: Loaded) -> Any:
        """The artifact that ``MODEL`` names, or ``None`` if the script loads no model."""
        return loaded.file

    def facts(self, loaded: Loaded, finding: Finding, steps: Steps) -> dict[str, Any]:
        """JSON data, which the templates read as ``engine``. Raises ``NeedsInferdiff`` if they cannot do the steps."""
        return {}

    def own_steps(self, loaded: Loaded, finding: Finding) -> Steps | None:
        """The steps for a finding that this engine shows in a way of its own."""
        return None

    def has_a_plain_pass(self, loaded: Loaded, call: Call) -> bool:
        """Whether the script can compute the reference itself, in ``plain_logits`` and ``plain_beams``."""
        return False

    def field_of(self, fact: str, stated_in: str, file: Any) -> str | None:
        """The one field of the file that states a fact of the metadata, as the template ``metadata`` names it."""
        return None
