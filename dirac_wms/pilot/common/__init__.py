"""The pilot's settings, errors and event loop."""
