"""Requirements, Rank, policies and queries: the ClassAd expressions that are evaluated."""
