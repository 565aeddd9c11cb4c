"""What each training framework does by default, what it can launch, and how it is told."""
