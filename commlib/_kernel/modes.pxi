# The frameworks that the program has imported, and their settings that belong to a thread or a
# scope. Every request reads those as it starts, and `commlib.runtime.modes` puts them in force
# again wherever the request finishes.

cdef object torch = None, jax = None  # once they are fully imported
cdef object count_function_modes, is_grad_enabled, is_inference_mode_enabled
cdef bint has_gpu_framework = False  # one that has not been found to see no GPU
cdef Py_ssize_t known_modules = 0, known_host_only = 0
cdef tuple NO_MODES = (None, None)


cdef inline int notice_frameworks() except -1:
    if len(IMPORTED) != known_modules or len(HOST_ONLY) != known_host_only:
        find_frameworks()


cdef int find_frameworks() except -1:
    global torch, jax, has_gpu_framework, known_modules, known_host_only
    global count_function_modes, is_grad_enabled, is_inference_mode_enabled
    modules, host_only = len(IMPORTED), len(HOST_ONLY)
    has_gpu_framework = any([name in IMPORTED for name in {"torch", "cupy"} - HOST_ONLY])
    found, jax = fully_imported("torch"), fully_imported("jax")
    if torch is None and found is not None:
        is_grad_enabled = found.is_grad_enabled
        is_inference_mode_enabled = found.is_inference_mode_enabled
        count_function_modes, torch = found._C._len_torch_function_stack, found
    if found is IMPORTED.get("torch") and jax is IMPORTED.get("jax"):
        known_modules, known_host_only = modules, host_only


cdef object fully_imported(str name):
    """Gives a module, or None if nobody has imported it, or another thread is still doing so."""
    module = IMPORTED.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


cpdef tuple current_modes():
    """Gives torch's settings and JAX's, with None for a framework that has not been imported."""
    notice_frameworks()
    of_torch = of_jax = None
    if torch is not None:
        # Asking for the default device is slow, and it is set by a mode on this stack.
        device = torch.get_default_device() if count_function_modes() else None
        of_torch = is_grad_enabled(), is_inference_mode_enabled(), device
    if jax is not None:
        of_jax = jax.config.jax_enable_x64, jax.config.jax_default_device
    return NO_MODES if of_torch is of_jax else (of_torch, of_jax)
