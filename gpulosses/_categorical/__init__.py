"""Losses over an axis of classes."""
