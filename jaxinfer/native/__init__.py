"""CPU kernels, in C++ behind XLA's foreign function interface."""
