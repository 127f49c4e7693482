"""How well generators learn from each loss."""
