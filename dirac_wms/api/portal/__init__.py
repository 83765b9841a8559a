"""The web portal. Its pages read and act only through the table of operations."""
