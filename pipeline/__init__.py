"""Stagewise: plan the training of a large model over a cluster."""
