"""The bundle for a host without a network, and the acceptance that runs there. See docs/reference/jobs.md.

The acceptance starts before anything is installed. So these modules import at their top only the standard library and
``packaging``, which comes with pytest and with transformers.
"""


class Refusal(Exception):
    """The arguments or the host do not allow a run. The message says why, and the exit code is 2."""
