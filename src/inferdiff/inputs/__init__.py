"""What checks are run on: prompts, corpora, draws, and how many of each."""
