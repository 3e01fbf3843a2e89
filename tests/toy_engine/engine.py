import tempfile
import zipfile
from pathlib import Path

from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.trace import Precision, Trace
from numpy_llama.engine import Llama


class ToyEngine:
    def __init__(self, path, device, dtype):
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
            self._model = Llama(Path(folder))
        self._precision = Precision.plain(dtype)
        self.info = EngineInfo("1.0", len(self._model.weights["lm_head.weight"]), None, False, ())

    def generate(self, prompts, settings):
        fed = [[*prompt, *settings.prefix] for prompt in prompts]
        with engine_call("Generating"):
            answers = self._model.generate(fed, settings.new_tokens, list(settings.end_tokens))
        return [
            Trace(tuple(prompt), tuple(tokens), settings, self._precision, logits=logits, path="the toy")
            for prompt, (tokens, logits) in zip(prompts, answers, strict=True)
        ]
