"""The built-in providers. None of them imports another."""
