"""CTranslate2 as an engine."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.interfaces import EngineInfo, Reference
from inferdiff.core.options import DTYPES, INTEGER_DTYPES, Options
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import Converts, Find, HasPinnedBuilds, Quantizes, RunsLocally
from inferdiff.engines.plugin import CHECKPOINT, Load, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.ctranslate2.folder import Ct2Folder, precision_of
from inferdiff.models.json_files import read_config
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import Scheme
from inferdiff.worker.client import Worker
from inferdiff.worker.environments import Recipe

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

_WITH_MKL = {"CT2_USE_MKL": "1"} if platform.machine() == "x86_64" else {}
"""MKL gives CTranslate2 its int16, and on an AMD CPU without VNNI it keeps int8 from overflowing."""
_PLAIN_MKL = {"MKL_CBWR": "COMPATIBLE"}
"""On an Intel CPU without VNNI, only MKL's slow kernels do not overflow."""


class CTranslate2(RunsLocally, Converts, Quantizes, HasPinnedBuilds):
    name = module = "ctranslate2"
    title = "CTranslate2"
    install = "pip install ctranslate2 sentencepiece"
    aliases = ("ct2",)
    formats = ("ctranslate2", CHECKPOINT)
    offers = capabilities(
        "weights attention beam_search one_beam batches chunked_prefill prefix_reuse rope_switch state one_pass"
    )
    adapter = "inferdiff.engines.ctranslate2.engine:CTranslate2Engine"
    script = "inferdiff.engines.ctranslate2.script"
    dtypes = (*DTYPES, *INTEGER_DTYPES)
    loads_in_any_dtype = True
    kernels = ("flash",)
    caches = ("dynamic",)
    quantizes = ("int8",)
    recipes = {  # the last release whose wheel has flash attention
        "ctranslate2-flash": Recipe(
            "ctranslate2",
            pip=(("ctranslate2==4.3.1", "numpy<2", "setuptools<80"),),
            with_gpu=("nvidia-cublas-cu12",),
            last_python=(3, 12),
        )
    }
    packages = ("ctranslate2",)
    nightly_models = ("tiny:llama", "tiny:t5")

    def owns(self, name: Name) -> bool:
        return "model.bin" in name.files

    def open(self, name: Name, find: Find) -> Artifact:
        from inferdiff.models.ctranslate2.artifact import Ct2Model

        return Ct2Model(name.path)

    def support_for(self, model: str, options: Options) -> Support:
        support = super().support_for(model, options)
        name = Name(model)
        if not self.owns(name):
            return support
        _, quantization = Ct2Folder(name.path).storage()
        return replace(support, quantized=(quantization,) if quantization else ())

    def folder_offers(self, name: Name) -> frozenset[str]:
        """Its converter copies a tokenizer or a template only on request. Without them, users take the original's."""
        offers = super().folder_offers(name)
        if not self.owns(name):
            return offers
        if "tokenizer.json" not in name.files:
            return frozenset()
        in_the_config = read_config(name.path / "tokenizer_config.json").get("chat_template")
        return offers if in_the_config or "chat_template.jinja" in name.files else offers - {"chat_template"}

    def convert(self, files: ModelFiles, dtype: str, quantization: str | None = None) -> Artifact:
        from inferdiff.models.ctranslate2.artifact import Ct2Model, to_ctranslate2

        return Ct2Model(to_ctranslate2(files, quantization))

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        return self.convert(files, scheme.name, scheme.name)

    def own_reference(self, load: Load, new_host: Callable[[], Host]) -> Reference | None:
        """Without an original, the reference is the engine's own plainest path."""
        if load.original:
            return None
        host = new_host() if load.options.python and self.is_installed() else load.host
        factory = "inferdiff.engines.ctranslate2.reference:PlainestPath"
        return host.build_reference(factory, load.artifact.path.absolute(), load.device, load.dtype)

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        return precision_of(dtype).weights

    def remark(self, case: Mapping[str, Any], info: EngineInfo) -> tuple[str, str] | None:
        """Its Generator fails on a batch in which some prompts have one token, and others more."""
        lengths = {len(prompt) for prompt in case.get("prompts", ())}
        if len(lengths) > 1 and 1 in lengths and not info.encoder_decoder:
            return "lone-token", "Its batch has a prompt of one token."
        return None

    def stand_ins(self, device: str) -> list[tuple[str, str | None]]:
        return [(device, "ctranslate2-flash")]

    def nightly_variables(self, python: str, device: str) -> dict[str, str]:
        """Defaults under which int8 does not overflow on this CPU, since that fault would hide any other."""
        if device != "cpu":
            return {}
        with contextlib.closing(Worker(python, Options.timeout, _WITH_MKL)) as worker:
            try:
                overflows = worker.build("inferdiff.engines.ctranslate2.overflow:Overflow").info
            except (Crash, NotRun):  # the part itself will say what is wrong with the engine
                overflows = False
        return _WITH_MKL | (_PLAIN_MKL if overflows else {})
