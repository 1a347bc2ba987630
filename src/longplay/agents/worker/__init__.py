"""`longplay worker` runs some agents in one process, and measures them."""
