"""The same few checks on every architecture, each in a process of its own."""
