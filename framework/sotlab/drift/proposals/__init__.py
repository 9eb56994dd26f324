"""Sources of object proposals."""
