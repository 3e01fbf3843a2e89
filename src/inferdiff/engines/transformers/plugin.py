"""transformers as an engine. It runs in the run's own process, unless ``--python`` names another."""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import Any, cast

from inferdiff.core.interfaces import Engine, Tokenizer
from inferdiff.core.kernels import HUB
from inferdiff.core.loaded_config import LoadedConfig
from inferdiff.core.options import Options
from inferdiff.engines.capabilities import capabilities, lora_if_asked
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import Find, HasTokenizer, RunsOriginals
from inferdiff.engines.plugin import CHECKPOINT, Load, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name

INSTALL_OUTLINES = "pip install outlines"


class Transformers(RunsOriginals, HasTokenizer):
    name = title = module = "transformers"
    install = "pip install torch transformers"
    packages = ("transformers", "torch")
    formats = (CHECKPOINT,)
    offers = capabilities(
        "weights attention beam_search one_beam allowed_tokens batches chunked_prefill conversation rope_switch "
        "one_pass state constraints compiled auto_tokenizer sampling processors embeddings packing continuous"
    )
    adapter = "inferdiff.engines.transformers.engine:TransformersEngine"
    tokenizer = "inferdiff.engines.transformers.tokenizer:AutoTokenizerSide"
    script = "inferdiff.engines.transformers.script"
    loads_in_any_dtype = True
    kernels = ("flash", "efficient", "cudnn", "flex", "flash_attn", "flash_attn_3", "flash_attn_4", HUB)
    caches = ("dynamic", "static", "offloaded", "offloaded_static", "float8")
    drafts = ("assistant", "lookup")

    def owns(self, name: Name) -> bool:
        """It claims no name, since the registry gives it every one that no other plug-in owns."""
        return False

    def open(self, name: Name, find: Find) -> Artifact:
        return find(name.text)

    def support_for(self, model: str, options: Options) -> Support:
        offers = self.offers | lora_if_asked(options)
        offers |= {"golden" if options.reference is None else "converted"}
        if not model.startswith("tiny:"):
            offers |= {"own_config"}
        return Support(self.dtypes, offers)

    def release(self, host: Host, options: Options) -> str | None:
        return super().release(host, options) if options.python else None

    def load_engine(self, load: Load) -> Engine:
        if load.options.python:
            return super().load_engine(load)
        from inferdiff.engines.transformers.engine import TransformersEngine

        return TransformersEngine(load.artifact.path, load.device, load.dtype)

    def auto_tokenizer(self, folder: Path, host: Host | None) -> Any:
        return _build(self.tokenizer, folder, host)

    def folder_tokenizer(self, folder: Path, host: Host | None) -> Tokenizer:
        factory = "inferdiff.engines.transformers.tokenizer:FolderTokenizer"
        return cast(Tokenizer, _build(factory, folder, host))

    def loaded_config(self, folder: Path, host: Host | None) -> LoadedConfig:
        return cast(LoadedConfig, _build("inferdiff.engines.transformers.config:ConfigReader", folder, host).info)

    def context_of(self, folder: Path) -> int | None:
        from inferdiff.engines.transformers.loading import context_of

        return context_of(folder)


def _build(factory: str, folder: Path, host: Host | None) -> Any:
    return host.build(factory, folder.absolute()) if host else pkgutil.resolve_name(factory)(folder)
