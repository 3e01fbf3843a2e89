"""Scores in a file, which an engine gave somewhere else."""
