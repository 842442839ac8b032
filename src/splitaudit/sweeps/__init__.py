"""Many cells: sweeps, placement and reproductions, in this process or on Ray."""
