"""Stored traffic: the server's view and, separately, the ground truth."""
