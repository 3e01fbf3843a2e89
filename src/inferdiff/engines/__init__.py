"""One adapter for each engine. An adapter imports only numpy and its engine."""
