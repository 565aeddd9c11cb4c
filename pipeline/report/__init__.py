"""Terminal tables, JSON documents, plots and HTML."""
