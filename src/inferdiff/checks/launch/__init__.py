"""A server's launch command against other commands of the same program."""
