import tempfile
import zipfile
from pathlib import Path

import numpy_llama.engine


def load(path):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
        return numpy_llama.engine.Llama(Path(folder))


def generate(path, prompts, settings):
    fed = [[*prompt, *settings.prefix] for prompt in prompts]
    return load(path).generate(fed, settings.new_tokens, list(settings.end_tokens))
