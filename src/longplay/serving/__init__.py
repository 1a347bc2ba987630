"""Making decisions from the live policy, in a program's own process or over HTTP."""
