"""A person's rounds: names, the report, what has changed, and exports."""
