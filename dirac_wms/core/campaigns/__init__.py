"""The rules for a campaign: how it is divided, merged and judged."""
