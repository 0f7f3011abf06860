"""Datasets, their normalisation and batches."""
