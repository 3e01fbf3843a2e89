"""One run on many processes and hosts, through pytest-xdist, and one job as many runs."""
