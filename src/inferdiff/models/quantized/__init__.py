"""Quantized checkpoints of transformers: a reader for each method, and the artifact that they share."""
