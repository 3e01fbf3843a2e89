"""The plan of a run, the case loop, acceptance and recording. It does not need pytest."""
