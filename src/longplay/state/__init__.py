"""The state that outlives a process: checkpoints, the event buffer and the model registry."""
