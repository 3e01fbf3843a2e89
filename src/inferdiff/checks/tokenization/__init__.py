"""Compare tokenizers: their inputs, the comparison, the causes of a mismatch and what it costs."""
