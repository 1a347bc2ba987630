"""The settings, and the plan that is built and checked from them."""
