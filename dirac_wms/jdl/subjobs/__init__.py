"""The ways in which one description gives many jobs, and their merge."""
