"""The Optimizer, the Splitter and the Dependency Checker, which bring jobs into grid queues."""
