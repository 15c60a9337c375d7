"""Compiles kernels written as Python functions to machine code, through LLVM."""
