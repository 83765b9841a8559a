"""The file catalogue, its replicas, and the rules for data that passes between jobs."""
