"""How ranks meet, part, fail and agree. It runs under the engine's lock, and is rarely needed."""
