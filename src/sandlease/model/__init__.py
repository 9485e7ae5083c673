"""Plain values that every layer shares. Nothing here talks to a provider or the ledger."""
