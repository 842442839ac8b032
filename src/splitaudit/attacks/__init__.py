"""Attacks on a view. Each is a module here that defines `ATTACK`, or an entry point in `splitaudit.attacks`."""

import os

# On a CPU, torch has two caches that hold a kernel and its buffers for each of the last 1,024 shapes. A search rarely
# repeats a shape, so they would grow by a gigabyte and save no time. Each reads its capacity at its first use.
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
