"""The truth, and the pass that emulates an engine's rounding."""
