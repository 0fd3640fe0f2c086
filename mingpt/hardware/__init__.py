"""Devices, memory, ranks and fast kernels."""
