"""Pipeline schedules: where chunks lie, the order of passes, the activations in flight, and the time."""
