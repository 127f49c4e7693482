"""Losses of single numbers: regression, binary classification and margins."""
