"""The chat suite: a request as users send it, followed from its template to its parsed reply."""
