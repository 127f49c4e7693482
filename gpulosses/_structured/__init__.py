"""Losses of embeddings, segmentations and sequences."""
