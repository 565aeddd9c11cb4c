"""Plotly figures, for those pages and for the web page."""
