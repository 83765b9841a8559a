"""From a file's text to its syntax tree."""
