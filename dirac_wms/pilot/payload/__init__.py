"""A payload's folder, command line, logs and limits, and what is wrapped around it."""
