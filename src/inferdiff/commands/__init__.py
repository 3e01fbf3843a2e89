"""The subcommands that have flags of their own. Each has ``declare`` and ``run``, and imports little before it runs."""
