"""This package compiles loops with numba, and caches the result on disk."""
