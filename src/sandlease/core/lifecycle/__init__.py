"""Each step of a sandbox, a snapshot or a drive, from its first record to its confirmed absence."""
