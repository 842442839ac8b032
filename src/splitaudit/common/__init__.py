"""Errors, files, run directories, progress, randomness and the names that every layer shares."""
