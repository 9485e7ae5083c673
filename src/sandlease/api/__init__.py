"""The public classes. The async ones are the source, and `sync.py` is generated from them."""
