"""The schema of report.json."""
