"""The drift detectors and correctors of Valognes (2020), chapter 4."""
