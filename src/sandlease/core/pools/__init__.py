"""Claims the members of pools, and makes new ones."""
