"""Copies databases, for backups, restores and moves between SQLite and MySQL."""
