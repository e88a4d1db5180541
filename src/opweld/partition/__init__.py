"""Decide which ops go together: the catalogue of fusions, and the driver that applies it."""
