"""The HTTP server of workers, servers and the demo, on which bad clients cannot stall good ones."""
