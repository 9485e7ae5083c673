"""The process that outlives owners and runs the reconcile loop for them."""
