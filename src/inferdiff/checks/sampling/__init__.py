"""The sampling suite: how tokens are picked, and where generation stops."""
