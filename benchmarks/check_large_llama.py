"""Run the decoding suite in bfloat16 on a random Llama of a billion parameters, which needs no download.

    python benchmarks/check_large_llama.py [--layers N] [FLAG OF `inferdiff check`]...

Rounding adds up over its wide rows and many layers as it does in a real model, and a GPU picks the same kernels.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from inferdiff import cli
from inferdiff.importing import uncollected
from inferdiff.settings.flags import count

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
VOCABULARY = 32_000


def write_llama(folder: Path, layers: int) -> int:
    """Returns the number of parameters. The tokenizer is that of ``tiny:bpe``, which knows only the first ids."""
    with uncollected():
        import torch
        import transformers

        from inferdiff.resources import FIXTURES

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(FIXTURES / "tiny_tokenizer.json"), **special)
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in special}
    config = transformers.LlamaConfig(
        **SIZES, **ids, num_hidden_layers=layers, vocab_size=VOCABULARY, max_position_embeddings=8192
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--layers", type=count, default=16, metavar="N", help="61 million parameters each")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "random-llama")
        print(f"The random Llama has {write_llama(folder, given.layers):,} parameters.", flush=True)
        return cli.main(["check", str(folder), "--suite=decoding", "--dtype=bfloat16", *flags])


if __name__ == "__main__":
    sys.exit(main())
