"""Contrastive losses, which compare every embedding of a batch with every other."""
