"""Clouds as shapes in space: frames, subsets and surfaces."""
