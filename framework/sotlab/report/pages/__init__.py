"""The HTML pages. A report is one self-contained file, rendered from saved results alone."""
