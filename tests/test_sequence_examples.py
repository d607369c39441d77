"""The sequence-parallel examples have one process's loss and gradients."""

import re
import sys
from functools import partial

import jobs
import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

sys.path.append(str(jobs.ROOT / "examples"))

import ring_attention
import ulysses_attention
import vision_language

DEVICE = None if torch.cuda.is_available() else "cpu"  # torch cannot use the stand-in's GPUs
on_ranks = pytest.mark.ranks(1, 2, 3, 4, backends=["mpi", "torch"], deadline=60, device=DEVICE)


def seeded(example, device):
    torch.manual_seed(0)
    return example.Model().to(device)


def one_process(model, tokens, labels, images=(), mask=None, causal=True):
    embeddings = model.words(tokens)
    if images:
        embeddings[mask] = torch.cat([model.encode(image) for image in images])
    attention = partial(scaled_dot_product_attention, is_causal=causal)
    logits = model(embeddings, torch.arange(tokens.shape[1], device=tokens.device), attention)
    loss = cross_entropy(logits.transpose(1, 2), labels)
    model.zero_grad()
    loss.backward()
    return loss.item()


def check_step(comm, example, batch, **options):
    model, alone = seeded(example, comm.device), seeded(example, comm.device)
    loss = example.step(comm, model, *batch, **options)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(one_process(alone, *batch, **options), rel=1e-5)
    for (name, parameter), answer in zip(model.named_parameters(), alone.parameters()):
        expected = torch.zeros_like(answer) if answer.grad is None else answer.grad
        assert (parameter.grad - expected).norm() <= 1e-5 * expected.norm(), name


@on_ranks
def test_a_step_of_each_example(comm):
    device = comm.device
    with torch.backends.cudnn.flags(allow_tf32=False):
        for causal in (True, False):
            batch = ulysses_attention.make_batch(device)
            check_step(comm, ulysses_attention, batch, causal=causal)
            check_step(comm, ring_attention, batch, causal=causal)
            short = [each[:, -3:] for each in batch]  # of four ranks, one has no tokens
            check_step(comm, ring_attention, short, causal=causal)
        check_step(comm, vision_language, vision_language.make_batch(device))
        for places in ([(1, 5, 16, 20)], []):  # fewer images than ranks, and none
            check_step(comm, vision_language, vision_language.make_batch(device, places))


@pytest.mark.job
@pytest.mark.parametrize(
    ("example", "backend", "runs"),
    [
        (ulysses_attention, "torch", [{"causal": True}, {"causal": False}]),
        (ring_attention, "mpi", [{"causal": True}, {"causal": False}]),
        (vision_language, "mpi", [{}]),
    ],
    ids=["ulysses_attention", "ring_attention", "vision_language"],
)
def test_the_script_prints_one_process_losses(example, backend, runs):
    expected = []
    for options in runs:
        model = seeded(example, "cpu")
        for _ in range(3):
            expected.append(one_process(model, *example.make_batch("cpu"), **options))
            for parameter in model.parameters():
                parameter.data -= 0.5 * parameter.grad
    env = {"COMMLIB_BACKEND": backend, "NVIDIA_TF32_OVERRIDE": "0"}
    result = jobs.run(jobs.under_mpirun(2, example.__file__, python=jobs.WARM), env)
    assert result.code == 0, result.output
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", result.output)]
    assert printed == pytest.approx(expected, rel=1e-5)
