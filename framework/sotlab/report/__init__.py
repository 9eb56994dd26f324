"""Outputs that are rendered from a result: console tables, CSV, LaTeX, figures, HTML pages and videos."""
