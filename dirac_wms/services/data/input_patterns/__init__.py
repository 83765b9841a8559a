"""A job gets all of its input: when a pattern in InputData is resolved, and to what."""
