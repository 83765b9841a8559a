"""Batch systems behind one interface, one module for each. They know nothing of pilots."""
