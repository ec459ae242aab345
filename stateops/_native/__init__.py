"""The optional C++ kernels for the CPU, and their loader."""
