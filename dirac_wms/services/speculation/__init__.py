"""Second attempts at a campaign's tail: which subjobs get one, in which slots, and when it gives way."""
