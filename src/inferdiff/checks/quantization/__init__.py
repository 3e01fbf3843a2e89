"""Quantized models: making them, whether their weights are honest, and what they cost."""
