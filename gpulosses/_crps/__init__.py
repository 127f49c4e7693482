"""The continuous ranked probability score of an ensemble."""
