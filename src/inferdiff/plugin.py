"""The pytest plugin. It only declares options: the suites' conftest starts everything else."""

from __future__ import annotations

import pytest

from inferdiff.options import add_flags


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("inferdiff", "inferdiff: differential checks of language-model inference")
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
