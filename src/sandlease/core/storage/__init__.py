"""Snapshots, forks and drives."""
