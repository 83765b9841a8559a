"""What the `db` commands do. They work on a server's files and databases, and not through its API."""
