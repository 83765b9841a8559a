"""Adding, suspending and removing users, and handing their files over."""
