"""What the built-in providers do alike. None of it is public: plugins use `contract.shell`."""
