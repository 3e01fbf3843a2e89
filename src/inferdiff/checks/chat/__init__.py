"""The chat suite's assertions, from a request's template to its parsed reply.

Importing this package registers the promise of a ``Chat``, by which a stored one replays and shrinks.
"""

from inferdiff.checks.chat import promise

__all__ = ["promise"]
