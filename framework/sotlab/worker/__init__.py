"""Code that runs in a tracker's process, under Python 3.8 or later with any NumPy."""
