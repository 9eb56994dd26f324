"""Readers and writers of other toolkits' result files."""
