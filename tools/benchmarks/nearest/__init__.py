"""Support for the vector benchmarks: the task, the libraries, their curves and the plots."""
