"""A dry run of what the agent would do with each CE, which stops at the first step that fails."""
