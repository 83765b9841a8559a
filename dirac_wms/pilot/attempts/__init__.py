"""The attempts that a pilot holds, each from its assignment to its last report."""
