"""The interpreter, the stack it sits on, and what they need to know of ops and of torch."""
