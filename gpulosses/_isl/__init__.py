"""The invariant statistical loss."""
