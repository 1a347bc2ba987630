"""What makes a processor durable: its checkpoint log and its local tables."""
