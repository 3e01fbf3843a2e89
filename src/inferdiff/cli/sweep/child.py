"""One architecture's process. It is forked from a server that has imported this module, so it starts at once."""

from __future__ import annotations

import os
import resource
import tempfile

from inferdiff.core.processes.channel import Channel
from inferdiff.importing import uncollected

with uncollected():
    import torch
    import transformers

    from inferdiff.plugin.check_server import serve
    from inferdiff.runner.libraries import import_model_libraries

    import_model_libraries()
    # transformers imports lazily. What every model needs is imported here, once.
    _SHARED = (transformers.LlamaForCausalLM, transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast)


def main(channel: Channel, scratch: str, variables: dict[str, str]) -> None:
    """Serve checks, with temporary files in ``scratch`` and with these environment variables."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(variables)
    tempfile.tempdir = scratch
    torch.set_num_threads(1)  # a tiny model gains nothing from more
    serve(channel)
