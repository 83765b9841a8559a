"""What a pilot is told about an attempt, and how that attempt's files come and go."""
