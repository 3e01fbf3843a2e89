import json
import zipfile

from inferdiff.engines.capabilities import capabilities
from inferdiff.engines.mixins import OwnsFormat, RunsLocally
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact


class ToyFile(Artifact):
    """A zip archive of a checkpoint."""

    def __init__(self, path):
        self.path = path

    def facts(self):
        config = json.loads(zipfile.Path(self.path, "config.json").read_bytes())
        return {facts.LAYERS: facts.Fact(config["num_hidden_layers"], "num_hidden_layers")}


class Toy(RunsLocally, OwnsFormat):
    name = title = "toy"
    module, install = "numpy", "pip install numpy"
    formats, dtypes = ("toy",), ("float32",)
    offers = capabilities("weights batches")
    adapter = "inferdiff.engines.toy.engine:ToyEngine"
    script = "inferdiff.engines.toy.script"

    def owns(self, name):
        return (name.start or b"").startswith(b"PK")

    def open(self, name, find):
        return ToyFile(name.path)
