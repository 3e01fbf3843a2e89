"""exllama as an engine."""

from __future__ import annotations

from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.packed.plugin import PackedPlugin


class Exllama(PackedPlugin):
    name = title = "exllama"
    module = "inferdiff.engines.exllama.source"
    install = "clone https://github.com/turboderp/exllama, and set INFERDIFF_EXLLAMA to that folder"
    offers = capabilities("weights chunked_prefill prefix_reuse state")
    adapter = "inferdiff.engines.exllama.engine:ExllamaEngine"
