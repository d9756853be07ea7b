"""What the Scipion plugin and the engine share. Valid Python 3.8, and free of torch."""
