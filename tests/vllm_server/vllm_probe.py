"""An extension of vLLM's workers, with which tests break, hold and measure an update."""

import errno
import os
import re
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import reload

from commlib.weights.vllm_routes import Routes
from commlib_vllm.loading import Loader

_REPLACED = []


def _replace(owner, name, replacement, times=-1):
    """The next so many calls go to the replacement, which gets the original first."""
    original, left = getattr(owner, name), times
    _REPLACED.append((owner, name, original))

    def wrapper(*arguments):
        nonlocal left
        left -= 1
        if not left:
            setattr(owner, name, original)
        return replacement(original, *arguments)

    setattr(owner, name, wrapper)


def _hold(path):
    Path(path).touch()
    while Path(path).exists():
        time.sleep(0.01)


class Probe:
    _pace = _calls = None

    def _probed(self):
        return self.weight_transfer_engine.model

    def heal(self):
        while _REPLACED:
            setattr(*_REPLACED.pop())

    def fail(self, step, times, who="last"):
        """Has the last worker, or "all", raise at this step so many times, or always for -1."""

        def refuse(original, *arguments):
            raise RuntimeError("the test broke it")

        def fill_disk(original, *arguments):
            raise OSError(errno.ENOSPC, "No space left on device")

        def spoil(original, model, *rest):
            next(model.parameters()).data.zero_()
            refuse(original)

        def load_some(original, weights):
            original(islice(weights, 3))  # which ends inside a fused parameter
            refuse(original)

        def refuse_live(original, model, metas):
            return (original if next(model.parameters()).is_meta else refuse)(model, metas)

        group = get_world_group()
        if who == "all" or group.rank == group.world_size - 1:
            steps = {
                "start": (reload, "start_reload", refuse),
                "plan": (reload, "plan_loads", refuse_live),
                "load": (self._probed(), "load_weights", load_some),
                "read": (Loader, "_assemble", refuse),
                "disk": (os, "posix_fallocate", fill_disk),
                "finish": (reload, "finish_reload", spoil),
            }
            _replace(*steps[step], times)

    def forbid_traces(self):
        """Has vLLM refuse every plan, as it does for loaders that quantize."""

        def refuse(original, *arguments):
            raise RuntimeError("load plan: online quantization")

        _replace(reload, "plan_loads", refuse)

    def complicate(self):
        """Has plans want some arrays whole on the first worker, and split a dimension of others."""

        def plan_loads(original, *arguments):
            plan = original(*arguments)

            def get_dest(name):
                if "gate_proj" in name and get_world_group().rank == 0:
                    return None
                pairs = plan.get_dest(name)
                return [(b, t.unflatten(1, (2, -1))) for b, t in pairs] if "o_" in name else pairs

            return SimpleNamespace(get_dest=get_dest, entries=plan.entries)

        _replace(reload, "plan_loads", plan_loads)

    def hold(self, path):
        """Has the next update make this file once it has written, and wait until it is gone."""

        def wait(original, *arguments):
            _hold(path)
            original(*arguments)

        if get_world_group().rank == 0:
            _replace(reload, "finish_reload", wait, 1)

    def hold_call(self, route, path):
        """Has each call of a route make this file first, and wait until the file is gone."""

        def wait(original, routes, method, called, *rest):
            if called == route:
                _hold(path)
            return original(routes, method, called, *rest)

        _replace(Routes, "_call", wait)

    def pace(self, seconds):
        """Slows each step of the model. Gives the number of steps since the last call."""
        if self._pace is None:
            self._probed().register_forward_pre_hook(self._note_step)
        steps, self._pace = (self._pace or [0])[0], [0, seconds]
        return {"steps": steps}

    def _note_step(self, *_):
        self._pace[0] += 1
        time.sleep(self._pace[1])

    def memory(self):
        """Gives the resident bytes, and their peak since the last call."""
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        return [int(re.search(rf"{key}:\s*(\d+)", status)[1]) << 10 for key in ("VmRSS", "VmHWM")]

    def time_copy(self):
        """Gives the seconds for one plain copy of this worker's weights, into memory in use."""
        weights = [each.data for each in self._probed().parameters()]
        copies = list(map(torch.clone, weights))
        start = time.perf_counter()
        for weight, copy in zip(weights, copies):
            weight.copy_(copy)
        return [time.perf_counter() - start]

    def calls(self):
        """Gives each route that this worker has called since the last call, with its times."""
        if self._calls is None:
            _replace(Routes, "_call", self._note_call)
        calls, self._calls = self._calls or [], []
        return calls

    def _note_call(self, original, routes, method, route, *rest):
        start = time.perf_counter()
        answer = original(routes, method, route, *rest)
        self._calls.append((route.partition("?")[0], start, time.perf_counter()))
        return answer
