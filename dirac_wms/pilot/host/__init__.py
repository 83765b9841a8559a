"""The worker's own means: processes, folders, control groups, accounts and time."""
