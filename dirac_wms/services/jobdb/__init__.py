"""Reads and changes the Job DB's rows: jobs, parents, attempts and grid queues."""
