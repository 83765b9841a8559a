"""Whose job goes next: fair share, limits, reservations, and the demand for pilots."""
