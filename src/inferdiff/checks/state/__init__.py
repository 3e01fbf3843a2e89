"""No result of an engine depends on the calls that came before it."""
