"""Floors, verdicts and metrics: pure functions on arrays and text."""
