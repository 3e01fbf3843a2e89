"""The engines that run GPTQ and AWQ checkpoints, and only those."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inferdiff.core.errors import NotRun
from inferdiff.core.options import Options
from inferdiff.core.paths import user_path
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.mixins import Find, HasPinnedBuilds, HasTorchModules, Quantizes, RunsLocally
from inferdiff.engines.plugin import CONVERSION_TIMEOUT, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.packed.layout import Packed, quantization_of
from inferdiff.models.quantized.methods import PACKED, method_of
from inferdiff.models.schemes import Scheme
from inferdiff.worker.environments import Recipe

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

_CALIBRATION_WINDOWS = 16
_CALIBRATION_LENGTH = 256


class PackedPlugin(RunsLocally):
    formats = ("packed",)
    dtypes: tuple[str, ...] = ("float16",)
    sample = "tiny:bpe::gptq4"
    compares_tensors = False

    def runs_as_stored(self, model: str) -> bool:
        return False

    def support_for(self, model: str, options: Options) -> Support:
        folder = user_path(model)
        if settings := quantization_of(folder):
            Packed(model, folder, settings)  # refuses a method that no engine here reads, before its dtypes are refused
        return Support(self.dtypes, self.offers | {"converted"}, quantized=self.dtypes)

    def size_dtype(self, dtype: str) -> str:
        return "int4"


class GptqModel(PackedPlugin, HasTorchModules, Quantizes, HasPinnedBuilds):
    name = module = "gptqmodel"
    title = "GPTQModel"
    install = "run `inferdiff worker gptqmodel`"
    offers = capabilities(
        "weights beam_search one_beam allowed_tokens batches chunked_prefill conversation state constraints one_pass"
    )
    adapter = "inferdiff.engines.packed.gptqmodel:GptqModelEngine"
    script = "inferdiff.engines.packed.script"
    caches = ("dynamic",)
    quantizes = ("gptq", "awq")
    # It fails with one thread, its default on two cores. Its packing extension would have to be compiled first.
    environment = (("GPTQMODEL_CPU_WORKERS", "2"), ("GPTQMODEL_DISABLE_PACK_EXT", "1"))
    recipes = {
        "gptqmodel": Recipe(
            "gptqmodel",
            pip=(  # without its own pins, which ask for a newer torch than it needs
                ("--no-deps", "gptqmodel==7.7.0", "accelerate", "torchao", "defuser", "tokenicer"),
                ("threadpoolctl", "device-smi", "pillow", "pypcre", "logbar", "ninja", "datasets"),
            ),
            inherits=True,
        )
    }

    def owns(self, name: Name) -> bool:
        return method_of(name) in PACKED

    def open(self, name: Name, find: Find) -> Artifact:
        from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint

        return QuantizedCheckpoint(find(name.text))

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        from inferdiff.inputs.corpus import Cutter
        from inferdiff.models import conversion
        from inferdiff.models.files import resolve
        from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint

        def make(folder: Path) -> None:
            windows = Cutter(files, files.text(), _CALIBRATION_LENGTH).code(None, 0, calibration=True)
            calibration = [window.tokens for window in itertools.islice(windows, _CALIBRATION_WINDOWS)]
            fitted = replace(scheme, group=scheme.group or _largest_group(files))
            with contextlib.closing(self.host(python, CONVERSION_TIMEOUT)) as host:
                quantizer = host.build("inferdiff.engines.packed.gptqmodel:Quantizer")
                quantizer.quantize(files.folder.absolute(), folder, fitted, calibration, device)

        folder = conversion.derived(files, scheme.name, make)
        return QuantizedCheckpoint(resolve(str(folder / "model"), folder))


class AutoGptq(PackedPlugin, HasTorchModules, HasPinnedBuilds):
    name = "autogptq"
    title = "auto-gptq"
    module = "auto_gptq"
    install = "run `inferdiff worker autogptq`"
    offers = capabilities("weights beam_search batches state")
    adapter = "inferdiff.engines.packed.autogptq:AutoGptqEngine"
    script = "inferdiff.engines.packed.script"
    dtypes = ("float32", "float16")
    recipes = {
        "autogptq": Recipe(
            "auto_gptq",
            pip=(
                ("transformers==4.44.2", "numpy<2", "datasets<3", "pyarrow<18", "pandas<3", "gekko", "rouge"),
                ("--no-deps", "auto-gptq==0.7.1", "peft==0.9.0", "accelerate==0.27.2"),
            ),
            inherits=True,
        )
    }
    nightly_models = ("tiny:bpe::gptq4",)

    def is_installed(self) -> bool:
        """It does not import beside the transformers that inferdiff needs."""
        return False


def _largest_group(files: ModelFiles) -> int:
    """The largest usual group size that splits the input of every linear layer evenly, into several groups."""
    from inferdiff.models.weights import skeleton

    if files.encoder_decoder:
        raise NotRun("GPTQModel quantizes only decoder-only models")
    widths = {module.in_features for module in skeleton(files.folder).modules() if hasattr(module, "in_features")}
    for size in (128, 64):
        if all(width % size == 0 and width > size for width in widths):
            return size
    return 32
