"""vllm_trainer.py KIND RANKS URL CHECKPOINT: publishes a checkpoint from a sharded trainer."""

import os
import sys
from pathlib import Path

from safetensors.numpy import load_file

import commlib
from commlib import weights


def rows(comm, checkpoint):
    """Deals out each array's rows in turn, so that no rank's part is a block."""
    own = slice(comm.rank, None, comm.world_size)
    arrays = load_file(checkpoint / "model.safetensors")
    return {name: commlib.Part(each[own], each.shape, own) for name, each in arrays.items()}


def fsdp(comm, checkpoint):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    store = dist.FileStore(str(checkpoint.parent / f"fsdp-{comm.all_gather(os.getpid())[0]}"))
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.world_size)
    mesh = dist.init_device_mesh("cpu", (comm.world_size,))
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def jax(comm, checkpoint):
    """Gives a nested tree, with each array's columns split over two devices."""
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh, tree = jax.sharding.Mesh(jax.devices("cpu"), "x"), {}
    for name, array in load_file(checkpoint / "model.safetensors").items():
        branch, (*steps, last) = tree, name.split(".")
        for step in steps:
            branch = branch.setdefault(step, {})
        spec = jax.sharding.PartitionSpec(*[None] * (array.ndim - 1), "x")
        branch[last] = jax.device_put(array, jax.sharding.NamedSharding(mesh, spec))
    return tree


def main(comm, kind, url, checkpoint):
    model = globals()[kind](comm, Path(checkpoint))
    with weights.Publisher(comm, "127.0.0.1:0") as publisher:
        weights.attach_vllm(publisher, url)
        assert [each.name for each in publisher.subscribers()] == [url]
        publisher.publish(model, version=7)
        publisher.wait()


if __name__ == "__main__":
    kind, ranks, *rest = sys.argv[1:]
    commlib.spawn(main, int(ranks), args=[kind, *rest], timeout=120)
