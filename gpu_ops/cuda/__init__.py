"""CUDA C kernels, compiled through CuPy. They run on Volta and later."""
