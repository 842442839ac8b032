"""Transforms of messages. Each is a module here that defines `DEFENSE`, or an entry point of this name."""
