"""Run the system under audit and its baselines, and return their captures."""
