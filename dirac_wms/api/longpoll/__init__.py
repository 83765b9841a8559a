"""Long polls: calls that the server holds open until it has something to report."""
