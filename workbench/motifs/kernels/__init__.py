"""The Numba kernels. They allocate nothing and release the GIL; `crew` runs them on threads.

Numba's cache notices a change only in a kernel's own file: after editing a helper, delete `__pycache__`.
"""
