"""The pytest plugin. In a run without the suites it only declares options, and imports nothing heavy."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Iterable
from typing import cast

import pytest

from inferdiff.resources import SUITES, within_suites
from inferdiff.settings.flags import add_flags, from_flags

_CONFIGURED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # No later hook runs if one of these options has a bad value.
    config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))
    config.add_cleanup(lambda: _withdraw_if_refused(config))
    group = parser.getgroup("inferdiff", "inferdiff: differential checks of language-model inference")
    group.addoption("--inferdiff", action="store_true", help="add inferdiff's suites to this run")
    group.addoption(
        "--inferdiff-model",
        dest="inferdiff_models",
        action="append",
        metavar="MODEL",
        help="hub id, model folder or file, or tiny:<model_type> (default: some tiny models); repeatable",
    )
    group.addoption(
        "--inferdiff-reference",
        dest="inferdiff_reference",
        metavar="MODEL",
        help="the original that the models were converted from, as for `inferdiff compare`",
    )
    group.addoption(
        "--inferdiff-command",
        dest="inferdiff_command",
        type=_words,
        metavar="LINE",
        help="start and check the server of this launch command, as in 'llama-server -m model.gguf'",
    )
    add_flags(group.addoption, prefix="inferdiff-")


def _words(line: str) -> list[str]:
    """The words of a launch command. No error quotes it, since it may hold a key."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not a list of words as a shell would read it: {error}") from None
    if not words:
        raise argparse.ArgumentTypeError("the command is empty")
    return words


def _withdraw_if_refused(config: pytest.Config) -> None:
    """If pytest has refused its command line, the run before must not pass for this one."""
    if sys.exception() is None or _CONFIGURED in config.stash:
        return
    paths = getattr(config.known_args_namespace, "file_or_dir", None) or config.getini("testpaths")
    if "--inferdiff" in _arguments(config) or _own_flags(config) or _names_the_suites(paths, config):
        _withdraw(config)


def _withdraw(config: pytest.Config) -> None:
    """Move the last run's results out of the output folder."""
    from inferdiff.runner.start import after_a_refused_command

    after_a_refused_command(_arguments(config), "--inferdiff-out")


def _arguments(config: pytest.Config) -> list[str]:
    usual = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return [*usual, *map(str, config.invocation_params.args)]


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_CONFIGURED] = True
    if _has_suites(config):
        from inferdiff.plugin import roles

        roles.attach(config)
    elif (flags := _own_flags(config)) and not config.option.pyargs:  # a package's name may stand for the suites
        _withdraw(config)
        raise pytest.UsageError(f"{flags[0]} has no effect without inferdiff's suites. Add --inferdiff to run them.")


def _own_flags(config: pytest.Config) -> list[str]:
    """The ``--inferdiff-`` options on the command line. Those in ``addopts`` are meant for other runs too."""
    given = (str(argument).partition("=")[0] for argument in config.invocation_params.args)
    return [flag for flag in given if flag.startswith("--inferdiff-")]


@pytest.hookimpl(tryfirst=True)  # before -m and -k
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.inferdiff and not any(item.path.parent == SUITES for item in items):
        from inferdiff.plugin import packaged_suites

        items += packaged_suites.collect(session)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """One worker for each GPU. Without any, xdist takes one for each core."""
    if not _has_suites(config) or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    from inferdiff.core.errors import UsageError
    from inferdiff.runner import machine

    try:
        device = from_flags(config.option).device
    except UsageError:  # the run itself will say so
        return None
    if device == "cpu" or config.option.markexpr in ("cpu", "not gpu"):
        return None
    return 1 if device not in (None, "cuda") else len(machine.visible_gpus(os.environ)) or None


def _has_suites(config: pytest.Config) -> bool:
    return config.option.inferdiff or _names_the_suites(getattr(config, "args", ()), config)


def _names_the_suites(paths: Iterable[str], config: pytest.Config) -> bool:
    folder = config.invocation_params.dir
    return any(within_suites(path, folder) is not None or (folder / path).resolve() == SUITES.parent for path in paths)
