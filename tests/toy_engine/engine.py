from inferdiff.engines.toy import script

from inferdiff.core.failures import engine_call
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.trace import Precision, Trace


class ToyEngine:
    def __init__(self, path, device, dtype):
        self._path, self._precision = path, Precision.plain(dtype)
        self.info = EngineInfo("1.0", len(script.load(path).weights["lm_head.weight"]), None, False, ())

    def generate(self, prompts, settings):
        with engine_call("Generating"):
            answers = script.generate(self._path, prompts, settings)
        return [
            Trace(tuple(prompt), tuple(tokens), settings, self._precision, logits=logits, path="the toy")
            for prompt, (tokens, logits) in zip(prompts, answers, strict=True)
        ]
