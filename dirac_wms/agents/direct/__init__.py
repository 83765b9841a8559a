"""Direct mode: the agent takes jobs itself, and each becomes one batch job that needs no network."""
