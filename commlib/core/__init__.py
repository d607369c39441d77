"""The protocol between ranks, as a state machine: events come in, and actions go out.

Nothing here does I/O, takes a lock, reads a clock or touches an array. `rank.Rank` is the whole,
`state` has every record and its moves, and docs/architecture.md walks through one message.
"""
