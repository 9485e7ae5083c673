"""The proxy's own process. All that it reads from a guest or a server is untrusted."""
