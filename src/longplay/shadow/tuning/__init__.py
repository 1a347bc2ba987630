"""This package chooses the weights of a policy that has `blend = "auto"`."""
