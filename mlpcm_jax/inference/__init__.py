"""Trained models as users call them, their compiled graphs, and their files."""
