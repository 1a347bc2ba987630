"""The embedded runner drives the same stages as the workers, in one process and with no broker."""
