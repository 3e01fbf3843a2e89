"""The pytest plugin. In a run without the suites it only declares options, and imports nothing heavy."""

from __future__ import annotations

import os

import pytest

from inferdiff.resources import SUITES, within_suites
from inferdiff.settings.flags import add_flags, from_flags


def pytest_addoption(parser: pytest.Parser) -> None:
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
    add_flags(group.addoption, prefix="inferdiff-")


def pytest_configure(config: pytest.Config) -> None:
    if _has_suites(config):
        from inferdiff.plugin import roles

        roles.attach(config)


@pytest.hookimpl(tryfirst=True)  # before -m and -k
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.inferdiff and not any(item.path.parent == SUITES for item in items):
        from inferdiff.plugin import guest

        items += guest.collect(session)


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
    folder = config.invocation_params.dir
    return config.option.inferdiff or any(
        within_suites(argument, folder) is not None or (folder / argument).resolve() == SUITES.parent
        for argument in getattr(config, "args", ())
    )
