"""Shows results to people: text, tables, progress bars and plots."""
