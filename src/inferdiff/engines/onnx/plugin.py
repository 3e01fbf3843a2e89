"""ONNX Runtime GenAI as an engine."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.options import DTYPES, Options
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.mixins import Converts, Find, HasTokenizer, Quantizes
from inferdiff.engines.plugin import CHECKPOINT, CONVERSION_TIMEOUT, Load, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.schemes import Scheme

if TYPE_CHECKING:
    from inferdiff.engines.onnx.folder import OnnxFolder
    from inferdiff.models.files import ModelFiles


class Onnx(HasTokenizer, Converts, Quantizes):
    name = "onnxruntime-genai"
    title = "ONNX Runtime GenAI"
    module = "onnxruntime_genai"
    install = "pip install onnxruntime-genai onnx-ir"
    aliases = ("onnx",)
    formats = ("onnx", CHECKPOINT)
    offers = capabilities(
        "weights chunked_prefill conversation prefix_reuse one_pass tokenizer streamed_text chat_template hidden_tokens"
    )
    tokenizer = "inferdiff.engines.onnx.tokenizer:OnnxTokenizer"
    adapter = "inferdiff.engines.onnx.engine:OnnxEngine"
    dtypes = ("float32",)
    caches = ("dynamic", "static")
    quantizes = ("onnx-int4",)
    environment = (("ORT_DISABLE_TELEMETRY", "1"),)
    packages = ("onnxruntime-genai",)

    def owns(self, name: Name) -> bool:
        return "genai_config.json" in name.files

    def open(self, name: Name, find: Find) -> Artifact:
        return self._opened(name.path)

    def runs_as_stored(self, model: str) -> bool:
        return super().runs_as_stored(model) or self.owns(Name(model))

    def support_for(self, model: str, options: Options) -> Support:
        support = super().support_for(model, options)
        name = Name(model)
        if not self.owns(name):
            return support
        dtype = self._opened(name.path).dtype
        return Support((dtype,), support.offers, quantized=() if dtype in DTYPES else (dtype,))

    def convert(self, files: ModelFiles, dtype: str) -> Artifact:
        return self._built(files, "fp32", "cpu", None)

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        return self._built(files, "int4", device.partition(":")[0], python)

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        return artifact.precision(dtype if dtype in DTYPES else "float32").weights

    def load_engine(self, load: Load) -> Engine:
        precision = load.artifact.precision(load.dtype)
        return cast(Engine, load.host.build(self.adapter, load.artifact.path.absolute(), load.device, precision))

    def _built(self, files: ModelFiles, precision: str, provider: str, python: str | None) -> Artifact:
        from inferdiff.models import conversion

        def make(folder: Path) -> None:
            with contextlib.closing(self.host(python, CONVERSION_TIMEOUT)) as host:
                builder = host.build("inferdiff.engines.onnx.builder:Builder")
                builder.build(files.folder.absolute(), folder, precision, provider)

        if not self.is_installed():
            raise NotRun(f"{self.title} is missing: {self.install}")
        return self._opened(conversion.derived(files, f"onnx-{precision}-{provider}", make, "onnx-ir"))

    def _opened(self, path: Path) -> OnnxFolder:
        try:
            from inferdiff.engines.onnx.folder import OnnxFolder
        except ImportError as error:
            raise UsageError(f"Reading {path} needs {error.name}: {self.install}") from error
        return OnnxFolder(path)
