"""From names and settings to a chain of providers."""
