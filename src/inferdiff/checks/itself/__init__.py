"""A server as its own reference: its paths against each other, its start against its later self, and plain sense."""
