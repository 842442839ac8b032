"""Attacks that need no model, and so apply to any traffic. They use its rows and, if declared, known plaintext."""
