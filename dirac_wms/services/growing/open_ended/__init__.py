"""Splits by files that take each matching file as it arrives, until their owner closes them."""
