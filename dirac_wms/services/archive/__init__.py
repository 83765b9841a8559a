"""The Job Monitor: what becomes of jobs, and of their sandboxes, when their time is up."""
