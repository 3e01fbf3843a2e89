"""The types that pass between all other parts. They need only numpy."""
