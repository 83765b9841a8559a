"""The Provenance DB, which keeps jobs once they have left the Job DB."""
