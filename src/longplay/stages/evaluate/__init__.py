"""Off-policy evaluation: what each policy would have earned on the logged traffic."""
