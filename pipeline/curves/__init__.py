"""From samples to cost curves, and from curves to the cost at one point."""
