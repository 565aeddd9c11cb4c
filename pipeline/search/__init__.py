"""Legal layouts, the cost model and the search over splits."""
