"""The entry point of the platform. vLLM calls it before the platform can be imported."""


def platform():
    return "torch_cpu_platform.TorchCpuPlatform"
