"""Interpreters with published releases of transformers."""

import os

import pytest

from inferdiff.cli.releases import installing
from inferdiff.core.errors import UsageError


def transformers_at(release):
    try:
        return str(installing.install("transformers", installing.version(release), ["transformers", "torch"]))
    except UsageError as error:
        if os.environ.get("INFERDIFF_REQUIRE_ENGINES"):
            raise
        pytest.skip(str(error))
