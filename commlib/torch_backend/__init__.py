"""commlib as a backend of torch.distributed, for CPU tensors.

Importing this module lets a program call `torch.distributed.init_process_group("commlib")`. From
torch 2.14 on, torch imports the module by itself. docs/torch-backend.md is the guide.
"""

from __future__ import annotations

import torch.distributed as dist

from commlib.torch_backend import groups, rendezvous

__all__ = ["register"]


def register() -> None:
    """Tells torch.distributed of the backend "commlib". Importing this module calls it."""
    dist.Backend.register_backend(groups.NAME, groups.create, extended_api=True, devices=["cpu"])
    rendezvous.extend_env_method()


register()
