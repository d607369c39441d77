"""Users' classes: how each is taken apart into plain values, and put together again."""
