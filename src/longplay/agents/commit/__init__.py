"""This package fixes the order in which an agent reads, writes and commits, and where it resumes."""
