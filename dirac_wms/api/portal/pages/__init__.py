"""One module for each group of pages. Each has a `pages`, which the registry finds."""
