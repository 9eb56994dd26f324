"""Ranking and significance testing of score tables, after Valognes 2020, without boxes or files."""
