"""Jobs' input and output sandboxes: what is kept for whom, and how output reaches its owner."""
