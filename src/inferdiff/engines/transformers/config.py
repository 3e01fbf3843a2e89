"""What this release of transformers makes of a ``config.json``. A release passes over fields that it does not know."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from inferdiff.core.errors import UsageError, first_line
from inferdiff.engines.transformers import releases
from inferdiff.models.classes import config_in


class LoadedConfig:
    def __init__(self, folder: Path) -> None:
        """``info`` has the text model's numbers, and its ``rope_parameters`` as transformers 5 lays them out."""
        releases.require_supported()
        try:
            config = releases.decoder_config(config_in(folder))
        except Exception as error:
            raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
        self.info: dict[str, Any] = {
            "release": transformers.__version__,
            "numbers": {name: value for name, value in config.to_dict().items() if type(value) in (int, float)},
            "rope": releases.whole_rope(config),
        }
