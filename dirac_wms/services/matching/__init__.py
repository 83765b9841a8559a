"""Whether a grid queue's jobs may run on a resource: Requirements, policies, sites and trust."""
