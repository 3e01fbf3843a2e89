"""Every engine that a run can name."""

from __future__ import annotations

from collections.abc import Mapping

from inferdiff.engines.catalog import BUILT_IN
from inferdiff.engines.spec import EngineSpec

CATALOG: Mapping[str, EngineSpec] = BUILT_IN
