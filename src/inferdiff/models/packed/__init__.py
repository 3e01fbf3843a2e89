"""GPTQ and AWQ checkpoints: the reader, which an adapter may import, and the artifact."""
