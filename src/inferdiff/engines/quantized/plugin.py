"""transformers with the library of a checkpoint's quantization. It runs in the run's own process."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING, cast

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.interfaces import Engine
from inferdiff.core.kernels import HUB
from inferdiff.core.options import Options
from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import Find, HasTorchModules, Quantizes
from inferdiff.engines.plugin import Load, Support
from inferdiff.models.artifact import Artifact
from inferdiff.models.kinds import Name
from inferdiff.models.quantized.methods import PACKED, method_of
from inferdiff.models.schemes import Scheme

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles
    from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint

_WRITERS = {
    **dict.fromkeys(("fp8", "fp8-block", "w8a8", "w4a16", "nvfp4", "mxfp4"), "compressed:write"),
    **dict.fromkeys(("nf4", "bnb-int8", "torchao-int8"), "on_loading:write"),
}


class Quantized(HasTorchModules, Quantizes):
    name = "transformers-quantized"
    title = "transformers with a quantizer"
    module = "transformers"
    install = "pip install compressed-tensors bitsandbytes torchao"
    formats = ("quantized",)
    offers = capabilities("weights beam_search one_beam allowed_tokens batches chunked_prefill conversation one_pass")
    adapter = "inferdiff.engines.quantized.engine:QuantizedEngine"
    dtypes = ("bfloat16", "float16", "float32")
    kernels = (HUB,)
    caches = ("dynamic",)
    quantizes = tuple(_WRITERS)
    compares_tensors = False
    packages = ("transformers", "torch", "compressed-tensors", "bitsandbytes", "torchao")
    sample = "tiny:bpe::fp8"

    def owns(self, name: Name) -> bool:
        return method_of(name) not in (None, *PACKED)

    def open(self, name: Name, find: Find) -> Artifact:
        from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint

        return QuantizedCheckpoint(find(name.text))

    def runs_as_stored(self, model: str) -> bool:
        return False

    def support_for(self, model: str, options: Options) -> Support:
        """Only the dtype that such models are used in runs by default."""
        dtypes = tuple(dtype for dtype in self.dtypes if dtype in options.dtypes) or self.dtypes[:1]
        offers = self.offers | {"converted"}
        if options.device != "cpu":  # only there do its users get hub kernels
            offers |= {"attention"}
        return Support(dtypes, offers, quantized=dtypes)

    def quantize(self, files: ModelFiles, scheme: Scheme, device: str, python: str | None) -> Artifact:
        from inferdiff.models import conversion
        from inferdiff.models.files import resolve
        from inferdiff.models.quantized_checkpoint import QuantizedCheckpoint

        try:
            write = pkgutil.resolve_name(f"{__package__}.{_WRITERS[scheme.name]}")
            folder = conversion.derived(files, scheme.name, functools.partial(write, files, scheme.name))
        except ImportError as error:
            raise NotRun(f"a library is missing ({first_line(error)}): {self.install}") from error
        return QuantizedCheckpoint(resolve(str(folder), folder))

    def release(self, host: Host, options: Options) -> str | None:
        return super().release(host, options) if options.python else None

    def load_engine(self, load: Load) -> Engine:
        if cast("QuantizedCheckpoint", load.artifact).reader.only_for_servers:
            raise NotRun("transformers cannot run this method: serve it, and run `inferdiff compare FOLDER URL`")
        arguments = load.artifact.path.absolute(), load.device, load.artifact.precision(load.dtype)
        if load.options.python:
            return cast(Engine, load.host.build(self.adapter, *arguments))
        return cast(Engine, pkgutil.resolve_name(self.adapter)(*arguments))
