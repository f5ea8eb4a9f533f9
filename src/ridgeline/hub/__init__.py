"""Kernel packages in the format of Hugging Face `kernels`: choose, fetch, verify and import.

This file imports nothing, because setuptools loads `build_hook` for every project that it builds.
"""
