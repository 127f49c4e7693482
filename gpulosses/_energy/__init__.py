"""The energy distance between two samples."""
