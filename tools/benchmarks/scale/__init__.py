"""The texts and the workloads of the scale benchmark."""
