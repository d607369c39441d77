# Reads the settings of torch and JAX that belong to a thread or a scope. Every request does so as
# it starts, and `commlib.runtime.modes` puts them in force again wherever the request finishes.

cdef object count_function_modes = None, is_grad_enabled, is_inference_mode_enabled


cdef object fully_imported(str name):
    """Gives a module, or None if nobody has imported it, or another thread is still doing so."""
    module = IMPORTED.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


cpdef tuple current_modes():
    """Gives torch's settings and JAX's, with None for a framework that has not been imported."""
    global count_function_modes, is_grad_enabled, is_inference_mode_enabled
    of_torch = of_jax = None
    if count_function_modes is None and (torch := fully_imported("torch")) is not None:
        is_grad_enabled = torch.is_grad_enabled
        is_inference_mode_enabled = torch.is_inference_mode_enabled
        count_function_modes = torch._C._len_torch_function_stack
    if count_function_modes is not None:
        # Asking for the default device is slow, and it is set by a mode on this stack.
        device = IMPORTED["torch"].get_default_device() if count_function_modes() else None
        of_torch = is_grad_enabled(), is_inference_mode_enabled(), device
    if (jax := fully_imported("jax")) is not None:
        of_jax = jax.config.jax_enable_x64, jax.config.jax_default_device
    return of_torch, of_jax
