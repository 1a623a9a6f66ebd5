"""The parts of the `matrix` topic: synthetic data, the calls to time, and the process for them."""
