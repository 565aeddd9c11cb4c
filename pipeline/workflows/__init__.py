"""What the commands do, as functions: these join the store to the pure packages."""
