"""The commands. Each declares its arguments, asks the client, shows the result and returns an exit code."""
