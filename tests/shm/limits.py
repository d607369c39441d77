"""What a host can deny a rank. As a pytest plug-in, it gives each rank of a job another lot."""

import ctypes
import errno
import os
import platform
import struct

_COPY_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}  # process_vm_readv and _writev
CAN_FORBID = platform.machine() in _COPY_CALLS
# Or MPI would try those calls too.
NO_COPIES_IN_MPI = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "UCX_TLS": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
}


def own_rank():
    names = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def forbid_copies():
    """Has the kernel refuse copies between processes, in every thread, as a container may."""
    first, last = _COPY_CALLS[platform.machine()]
    program = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 2, 0, first),
        (0x15, 1, 0, last),
        (0x06, 0, 0, 0x7FFF0000),  # allow
        (0x06, 0, 0, 0x00050000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    libc, no_new_privileges = ctypes.CDLL(None), 38
    seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, 1, 1, described) == 0


def pytest_configure():
    if own_rank() == 1 and CAN_FORBID:
        forbid_copies()
    if own_rank() == 2:
        os.environ["COMMLIB_SHARED_MEMORY"] = "false"
