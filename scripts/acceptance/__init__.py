"""The bundle for a host without a network, and the acceptance that runs there.

The acceptance starts before anything is installed, so ``clock``, ``manifest``, ``parts`` and ``installing`` import only
the standard library and ``packaging``, which comes with pytest and with transformers. The modules that import
inferdiff are imported once the bundle is installed.
"""


class Refusal(Exception):
    """The arguments or the host do not allow a run. The message says why, and the exit code is 2."""
