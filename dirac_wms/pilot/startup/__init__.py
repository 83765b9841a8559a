"""What a pilot does before its first job: the node's checks and the start-up scripts."""
