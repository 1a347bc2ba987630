"""Off-policy estimates of what each policy would have earned."""
