"""The Computing Element that is the agent's own machine."""
