"""What makes a fold durable: its journal and its local tables."""
