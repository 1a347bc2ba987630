"""Ways to group users and items."""
