"""A `learn` agent evaluates and trains the policies of one group."""
