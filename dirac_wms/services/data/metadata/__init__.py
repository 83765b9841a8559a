"""The metadata of catalogue files: its rows, queries over it, and what outputs inherit."""
