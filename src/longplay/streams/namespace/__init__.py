"""This package names a namespace's topics, checks them, and creates them."""
