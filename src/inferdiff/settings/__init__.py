"""What the user asks for: flags, settings and known issues."""
