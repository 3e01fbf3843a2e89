"""From results to what people read: results.jsonl, the terminal summary and the HTML report."""
