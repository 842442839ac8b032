"""Plan an audit, run its stages in order, and seal and verify its run directory."""
