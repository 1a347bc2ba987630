"""This package keeps the state that outlives a process: checkpoints, the event buffer and the model registry."""
