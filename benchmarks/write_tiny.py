"""Write tiny models as ordinary checkpoints: python benchmarks/write_tiny.py FOLDER MODEL_TYPE..."""

import argparse
from pathlib import Path

from inferdiff.models.tiny import write_tiny
from inferdiff.models.tiny_config import MODEL_TYPES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("types", nargs="+", choices=MODEL_TYPES, metavar="MODEL_TYPE")
given = parser.parse_args()
for model_type in given.types:
    write_tiny(model_type, 0, given.folder / model_type)
