"""The worker's operating system: processes, folders, control groups, accounts and time."""
