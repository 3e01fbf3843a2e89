"""Keep the drawn inputs a matter of the seed alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

from hypothesis.internal import constants_ast
from hypothesis.internal.conjecture import providers


@contextlib.contextmanager
def seed_alone() -> Iterator[None]:
    """Keeps Hypothesis from drawing the constants of whichever local modules are imported: workers differ in those.

    Only private names turn that off. They are used here alone, and pyproject.toml admits the releases that have them.
    """
    cache = providers.CONSTANTS_CACHE.cache  # other tests of the same run fill it and read it
    cache.clear()
    try:
        with mock.patch.object(providers, "_get_local_constants", constants_ast.Constants):
            yield
    finally:
        cache.clear()
