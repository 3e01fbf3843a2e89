"""The two sides of a comparison, and the assertions of each suite."""
