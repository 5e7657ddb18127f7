"""Estimates of each job's GPUs, memory, disk and time, and detection of the hardware."""
