"""The lifecycle, written once for the API, the warden and the server.

    chains/     from names and settings to a chain of providers
    lifecycle/  create, hand over, examine and destroy
    guest/      commands, files and ports of one sandbox
    pools/      claim and refill
    storage/    snapshots, forks and drives
    guarding/   the reconcile loop, and the link to the warden that runs it

All of it runs on one asyncio loop of our own, and is cancelled only through anyio's scopes.
Clean-up runs in a shielded scope with a deadline of its own.
"""
