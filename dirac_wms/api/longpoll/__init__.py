"""Calls that are held open until there is something to say."""
