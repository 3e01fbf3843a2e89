"""llama.cpp as an engine, through llama-cpp-python."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from inferdiff import cache
from inferdiff.core.errors import NotRun
from inferdiff.core.interfaces import Engine, Tokenizer
from inferdiff.core.options import DTYPES, Options
from inferdiff.core.trace import Precision
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.llamacpp import build
from inferdiff.engines.llamacpp.text import EngineText
from inferdiff.engines.mixins import Converts, Find, HasPinnedBuilds, Quantizes, ReadsOwnText
from inferdiff.engines.plugin import CHECKPOINT, CONVERSION_TIMEOUT, EnginePlugin, Load, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.quantized.methods import method_of
from inferdiff.models.schemes import Scheme
from inferdiff.models.text import Text
from inferdiff.worker import environments
from inferdiff.worker.environments import Recipe

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles
    from inferdiff.models.gguf.restore import Gguf

_BUILT = Recipe("llama_cpp", build=Path(build.__file__))
_ROUTES_IN_STEPS = ("n_group", "input_jitter_noise")
"""Fields of models whose routers make several choices in a row. llama.cpp shows only the last."""


class LlamaCpp(ReadsOwnText, Converts, Quantizes, HasPinnedBuilds):
    name = "llamacpp"
    title = "llama.cpp"
    module = "llama_cpp"
    install = "pip install llama-cpp-python, or run `inferdiff worker llamacpp` for a pinned build"
    aliases = ("llama.cpp",)
    formats = ("gguf", CHECKPOINT)
    offers = capabilities(
        "weights attention chunked_prefill micro_batches conversation prefix_reuse tokenizer auto_tokenizer state "
        "end_tokens one_pass streamed_text chat_template hidden_tokens"
    )
    adapter = "inferdiff.engines.llamacpp.engine:LlamaCppEngine"
    tokenizer = "inferdiff.engines.llamacpp.tokenizer:LlamaCppTokenizer"
    script = "inferdiff.engines.llamacpp.script"
    kernels = ("flash",)
    caches = ("float32", "float16", "bfloat16", "q8_0", "q4_0")
    drafts = ("lookup",)
    quantizes = (
        "q8_0",
        "q5_1",
        "q5_0",
        "q4_1",
        "q4_0",
        "q6_k",
        "q5_k_m",
        "q5_k_s",
        "q4_k_m",
        "q4_k_s",
        "q3_k_m",
        "q2_k",
    )
    converts_each_dtype = True
    recipes = {
        "llamacpp": _BUILT,
        "llamacpp-cuda": replace(_BUILT, build_arguments=("--cuda",), needs_gpu=True),
    }
    packages = ("llama-cpp-python",)

    def owns(self, name: Name) -> bool:
        return name.is_a_gguf_file

    def open(self, name: Name, find: Find) -> Artifact:
        return _opened(name.path)

    def check_reference(self, reference: str, its_owner: EnginePlugin) -> None:
        """A quantized checkpoint will do for its config, since many models are published in no other form."""
        if method_of(Name(reference)) is None:
            super().check_reference(reference, its_owner)

    def support_for(self, model: str, options: Options) -> Support:
        support = super().support_for(model, options)
        name = Name(model)
        if not self.owns(name):
            return support
        file = _opened(name.path)
        offers = support.offers if file.tensors else support.offers - {"weights"}
        return Support((file.dtype,), offers, quantized=() if file.dtype in DTYPES else (file.dtype,))

    def convert(self, files: ModelFiles, dtype: str) -> Artifact:
        return _opened(self._converted(files, dtype))

    def _converted(self, files: ModelFiles, dtype: str) -> Path:
        """inferdiff writes the commonest architectures itself, and leaves the others to llama.cpp's converter."""
        from inferdiff.engines.llamacpp.converter import SCRIPT, Converter
        from inferdiff.models import conversion
        from inferdiff.models.classes import config_in
        from inferdiff.models.gguf import export

        if config_in(files.folder).model_type in export.ARCHITECTURES:
            return export.to_gguf(files, dtype)
        converter = Converter(self._find_script(SCRIPT))

        def make(folder: Path) -> None:
            converter.convert(files.folder, folder / "model.gguf", dtype)

        kind = f"gguf-{dtype}-{cache.fingerprint('', converter.sources)[:8]}"
        return conversion.derived(files, kind, make, "gguf") / "model.gguf"

    def _find_script(self, name: str) -> Path:
        """One of llama.cpp's scripts: beside this interpreter or that of a pinned build, or else on the PATH."""
        pinned = [environments.existing(worker, recipe) for worker, recipe in self.recipes.items()]
        for python in filter(None, [sys.executable, *pinned]):
            script = Path(python).with_name(name)
            if script.is_file():
                return script
        if on_the_path := shutil.which(name):
            return Path(on_the_path)
        raise NotRun(f"this architecture needs {name} on the PATH: run `inferdiff worker llamacpp`")

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        from inferdiff.models import conversion

        def make(folder: Path) -> None:
            with contextlib.closing(self.host(python, CONVERSION_TIMEOUT)) as host:
                quantizer = host.build("inferdiff.engines.llamacpp.quantizer:Quantizer")
                quantizer.quantize(self._converted(files, "float32"), folder / "model.gguf", scheme.name)

        return _opened(conversion.derived(files, scheme.name, make) / "model.gguf")

    def load_engine(self, load: Load) -> Engine:
        from inferdiff.models.weights import skeleton

        file = cast("Gguf", load.artifact)
        model = skeleton(load.original.folder) if load.original else file.skeleton()
        config = model.config.get_text_config(decoder=True)
        has_gelu = any("gelu" in type(module).__name__.lower() for module in model.get_decoder().modules())
        gelu = "float16" if has_gelu else "float32"  # ggml looks it up in a table
        precision = replace(Precision.plain("float32"), activations=file.activations, gelu=gelu)
        routes_in_steps = any(hasattr(config, field) for field in _ROUTES_IN_STEPS)
        routed = bool(file.setting("expert_count")) and not routes_in_steps
        return cast(Engine, load.host.build(self.adapter, file.path.absolute(), load.device, precision, routed))

    def load_tokenizer(self, load: Load) -> Tokenizer:
        if reason := cast("Gguf", load.artifact).stand_in:
            raise NotRun(f"{reason}: convert with llama.cpp's script and run `inferdiff compare`")
        return super().load_tokenizer(load)

    def own_text(self, artifact: Artifact, tokenizer: Callable[[], Tokenizer]) -> Text | None:
        return None if cast("Gguf", artifact).stand_in else EngineText(tokenizer())

    def reference_dtype(self, dtype: str, artifact: Artifact) -> str:
        """It keeps its activations in float32, whatever the file holds."""
        return "float32"

    def stand_ins(self, device: str) -> list[tuple[str, str | None]]:
        """The build for the CPU runs beside a GPU too: the two have no kernel in common."""
        return [("cpu", None)] if device == "cpu" else [("cpu", None), (device, "llamacpp-cuda")]


def _opened(path: Path) -> Gguf:
    from inferdiff.models.gguf.restore import open_gguf

    return open_gguf(path)
