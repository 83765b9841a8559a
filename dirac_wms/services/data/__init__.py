"""Keeps the data that passes between jobs whole: a job gets all of its input, and a result stands once."""
