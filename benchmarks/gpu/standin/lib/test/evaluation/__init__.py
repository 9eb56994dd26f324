"""The benchmark writes `local.py` here, in a temporary copy."""
