"""Statistics that need no model and no torch."""
