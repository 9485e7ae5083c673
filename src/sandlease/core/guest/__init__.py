"""Commands, files and ports of one sandbox."""
