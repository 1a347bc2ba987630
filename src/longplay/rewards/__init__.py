"""Running moments of listening time, and the reward functions that use them."""
