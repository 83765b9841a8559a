"""Following running jobs' logs and progress, and sending commands to their payloads."""
