"""A result as terminal text, JSON and HTML."""
