"""This stage evaluates off-policy: it finds what each policy would have earned on the logged traffic."""
