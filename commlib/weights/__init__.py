"""A feed of weights from a trainer to any number of servers, which sends only what has changed.

A publisher copies its shards into one of three snapshots, and answers requests from threads of
its own. A subscriber does the rest, also in the background: it *leases* a version, plans with
`reshard`'s planner, pulls the chunks that it wants, and checks them. `update` then only copies.

    publisher: sources -> snapshots -> links, which serving admits and the scheduler leases to
    subscriber: following -> plans -> pulling -> staging or streams -> targets

`attaching` has a vLLM server follow the feed. The server's side is the package `commlib_vllm`.
"""

from commlib.weights.attaching import attach_vllm
from commlib.weights.publisher import Publisher
from commlib.weights.subscriber import Subscriber

__all__ = ["Publisher", "Subscriber", "attach_vllm"]
