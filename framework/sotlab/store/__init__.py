"""Run files, their keys, and the validation that decides whether a stored run may be reused."""
