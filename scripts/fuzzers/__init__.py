"""Fuzzers, which `scripts/fuzz` runs."""
