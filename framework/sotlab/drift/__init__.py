"""Drift handling: a detector and a corrector wrapped around any tracker."""
