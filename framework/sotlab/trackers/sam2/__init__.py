"""SAM 2 (Ravi et al. 2024) as a tracker, on whole frames or on a search window that follows the target."""
