"""Run a child process and exchange messages with it. No other part of inferdiff starts a process that it must stop."""
