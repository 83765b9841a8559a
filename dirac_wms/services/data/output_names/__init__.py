"""A result stands once: which names a submission writes, and whether they are free."""
