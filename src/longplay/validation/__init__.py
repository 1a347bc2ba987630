"""This package checks events and requests, once. After it, code trusts its types."""
