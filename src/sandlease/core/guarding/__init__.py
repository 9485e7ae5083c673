"""The reconcile loop, and the link to the warden that runs it."""
