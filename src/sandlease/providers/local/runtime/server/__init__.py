"""The fork server, which makes and removes sandboxes and whatever they keep on disk."""
