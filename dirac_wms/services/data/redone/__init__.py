"""What the catalogue knows of redos: which results are outdated, and which names have changed."""
