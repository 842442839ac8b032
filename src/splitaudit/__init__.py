"""Measure how much text a split language model gives away to its server."""

# The subpackage is imported first. Imported later, it would replace the function `audit` as this module's attribute.
import splitaudit.audit  # noqa: F401
from splitaudit.api import audit, convert, demo, generate, keys, record, recover, reproduce, serve, sweep, train, verify
from splitaudit.common.errors import InputError

__all__ = [
    "InputError",
    "audit",
    "convert",
    "demo",
    "generate",
    "keys",
    "record",
    "recover",
    "reproduce",
    "serve",
    "sweep",
    "train",
    "verify",
]
