"""What this release of transformers makes of a ``config.json``. A release passes over fields that it does not know."""

from __future__ import annotations

from pathlib import Path

import transformers

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.loaded_config import LoadedConfig
from inferdiff.engines.transformers import releases
from inferdiff.models.classes import config_in


class ConfigReader:
    def __init__(self, folder: Path) -> None:
        """The reading is in ``info``, which a worker hands over with any object that it builds."""
        releases.require_supported()
        try:
            config = releases.decoder_config(config_in(folder))
        except Exception as error:
            raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
        numbers = {name: value for name, value in config.to_dict().items() if type(value) in (int, float)}
        self.info = LoadedConfig(transformers.__version__, numbers, releases.whole_rope(config))
