"""Run an adapter in another process, under any interpreter, so that its death or hang costs one result."""
