# Plain arrays, read and made through their C interfaces. An array is plain if it is a NumPy array
# or a CPU torch tensor of numbers, whose values lie in its memory in C order.

cdef enum:
    MAX_DIMS = 32
    DTYPE_COUNT = 23  # a dtype's code is its place in `NUMERIC`
    ON_CPU = 1

cdef struct View:
    char* data
    int64_t* shape
    Py_ssize_t nbytes
    int ndim, dtype
    bint is_tensor, is_writable

cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLManagedTensor:
    uint32_t major, minor
    void* owner
    void (*deleter)(DLManagedTensor*) noexcept nogil
    uint64_t flags
    DLTensor tensor

cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void* unused[3]
    int (*to_object)(DLManagedTensor*, PyObject**) except -1
    int (*from_object)(object, DLTensor*) except -1

cdef char[DTYPE_COUNT] ITEMSIZES, DLPACK_KINDS
ITEMSIZES[:] = [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 8, 16, 2, 1, 1, 1, 1, 1, 1, 1, 1]
DLPACK_KINDS[:] = [6, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 5, 5, 4, 10, 12, 11, 13, 14, 9, 8, 7]
cdef char[24] CODE_BY_NUMBER  # NumPy's own type numbers
cdef char[16][17] CODE_BY_DLPACK  # by kind and item size, for the dtypes that torch holds
cdef list NUMPY_DTYPES = [BY_NAME.get(name) for name in NUMERIC], TORCH_DTYPES = []
memset(CODE_BY_NUMBER, -1, sizeof(CODE_BY_NUMBER))
memset(CODE_BY_DLPACK, -1, sizeof(CODE_BY_DLPACK))
for _dtype in map(cnp.dtype, "?bBhHiIlLqQefdFD"):
    CODE_BY_NUMBER[_dtype.num] = NUMERIC.index(_dtype.name)

cdef DLPackExchangeAPI* dlpack = NULL
cdef object Tensor = None, Parameter = None, is_neg, forward_ad


cdef class NotPlain(Exception):
    """The kernel cannot handle a value by itself, and leaves the whole tree to `commlib.trees`."""


cdef bint knows_tensors() except -1:
    """True once Python has loaded the adapter of a torch that has DLPack's C interface."""
    global dlpack, Tensor, Parameter, is_neg, forward_ad
    if Tensor is None and "torch" in ADAPTERS:
        torch = IMPORTED["torch"]
        TORCH_DTYPES[:] = [vars(torch).get(name) for name in NUMERIC]
        for code in range(DTYPE_COUNT):
            if TORCH_DTYPES[code] is not None:
                CODE_BY_DLPACK[<int>DLPACK_KINDS[code]][<int>ITEMSIZES[code]] = code
        is_neg, forward_ad = torch.Tensor.is_neg, torch.autograd.forward_ad
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if capsule is not None:
            api = <DLPackExchangeAPI*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
            dlpack = api if api.major == 1 else NULL
        Tensor, Parameter = torch.Tensor, torch.nn.Parameter
    return dlpack != NULL


cdef inline int look_at(obj, View* view) except -1:
    """Describes a plain array, or raises NotPlain."""
    if type(obj) is not cnp.ndarray:
        return look_at_tensor(obj, view)
    cdef int number = cnp.PyArray_TYPE(obj), ndim = cnp.PyArray_NDIM(obj)
    cdef int code = <signed char>CODE_BY_NUMBER[number] if number < 24 else extended_code(obj)
    if code < 0 or ndim > MAX_DIMS:
        raise NotPlain
    if not (cnp.PyArray_IS_C_CONTIGUOUS(obj) and cnp.PyArray_ISNOTSWAPPED(obj)):
        raise NotPlain
    view[0] = View(cnp.PyArray_BYTES(obj), <int64_t*>cnp.PyArray_DIMS(obj), ITEMSIZES[code],
                   ndim, code, False, cnp.PyArray_ISWRITEABLE(obj))
    for dim in range(ndim):
        view.nbytes *= view.shape[dim]


cdef int extended_code(array) except -2:
    name = NAMES.get(array.dtype)
    return -1 if name is None else NUMERIC.index(name)


cdef int look_at_tensor(obj, View* view) except -1:
    cdef DLTensor tensor
    cdef int64_t count = 1
    cdef int code = -1
    if not (knows_tensors() and (type(obj) is Tensor or type(obj) is Parameter)):
        raise NotPlain
    # DLPack says nothing of lazy negation and conjugation, tangents, or freed storage.
    if (REGISTERED and type(obj) in REGISTERED) or is_neg(obj) or forward_ad._current_level >= 0:
        raise NotPlain
    try:
        dlpack.from_object(obj, &tensor)
    except (RuntimeError, BufferError):  # sparse, nested, quantized, meta, or inside torch.func
        raise NotPlain from None
    if tensor.code < 16 and tensor.bits <= 128 and tensor.lanes == 1:
        code = <signed char>CODE_BY_DLPACK[tensor.code][tensor.bits >> 3]
    if code < 0 or tensor.device_type != ON_CPU or tensor.ndim > MAX_DIMS:
        raise NotPlain
    for dim in reversed(range(tensor.ndim)):
        if tensor.shape[dim] > 1 and tensor.strides[dim] != count:
            raise NotPlain
        count *= tensor.shape[dim]
    view[0] = View(tensor.data + tensor.byte_offset, tensor.shape, count * ITEMSIZES[code],
                   tensor.ndim, code, True, True)
    if tensor.bits == 8 and obj.dtype is not TORCH_DTYPES[code]:  # such as torch.uint4
        raise NotPlain
    if tensor.code == 5 and obj.is_conj():
        raise NotPlain
    # A view of freed storage has its own offset for a pointer, and offsets are small.
    if count and <size_t>view.data >> 40 == 0:
        if view.data == NULL or <size_t>view.data == obj.storage_offset() * ITEMSIZES[code]:
            raise NotPlain


cdef cnp.dtype numpy_dtype(int code):
    if NUMPY_DTYPES[code] is None:  # it is from ml_dtypes, which only Python imports
        NUMPY_DTYPES[code] = BY_NAME.get(NUMERIC[code])
        if NUMPY_DTYPES[code] is None:
            raise NotPlain
    return <cnp.dtype>NUMPY_DTYPES[code]


cdef void drop_owner(void* owner) noexcept with gil:
    Py_DECREF(<object>owner)


cdef void drop_tensor(DLManagedTensor* block) noexcept nogil:
    if block.owner != NULL and Py_IsInitialized():
        drop_owner(block.owner)
    free(block)


cdef object new_array(View* view, owner):
    """Makes an array like `view`: on `view.data` if that has an `owner`, or else on new memory."""
    cdef PyObject* made
    cdef char* given = NULL if owner is None else view.data
    if not view.is_tensor:
        dtype = numpy_dtype(view.dtype)
        Py_INCREF(dtype)  # the call takes this reference
        array = PyArray_NewFromDescr(
            cnp.ndarray, dtype, view.ndim, <cnp.npy_intp*>view.shape, NULL, given,
            0 if owner is None else cnp.NPY_ARRAY_WRITEABLE, NULL)
        if owner is not None:
            cnp.set_array_base(array, owner)
        view.data = cnp.PyArray_BYTES(array)
        return array
    code, itemsize = DLPACK_KINDS[view.dtype], ITEMSIZES[view.dtype]
    if not knows_tensors() or TORCH_DTYPES[view.dtype] is None:
        raise NotPlain
    block = <DLManagedTensor*>malloc(sizeof(DLManagedTensor) + (view.nbytes + 64) * (owner is None))
    if block == NULL:
        raise MemoryError
    if owner is None:
        view.data = <char*>(<size_t>(block + 1) + 63 & ~63)
    block[0] = DLManagedTensor(1, 0, NULL, drop_tensor, 0, DLTensor(
        view.data, ON_CPU, 0, view.ndim, code, 8 * itemsize, 1, view.shape, NULL, 0))
    if owner is not None:
        Py_INCREF(owner)
        block.owner = <void*>owner
    dlpack.to_object(block, &made)  # takes the block, and copies the shape
    tensor = <object>made
    Py_DECREF(tensor)
    return tensor


@cython.final
cdef class Forecast:
    """Makes a message's first array while the receive waits, if the last two messages' were alike.

    It can also copy that array's values while their frame is still being written. Use it under the
    engine's lock.
    """
    cdef View view
    cdef int64_t[MAX_DIMS] shape
    cdef bint has_repeated
    cdef object array
    cdef uint64_t order  # of the receive that made it, as a tensor has its maker's inference mode
    cdef char* source  # the array holds `copied` bytes from here
    cdef Py_ssize_t copied

    cdef inline int prepare(self, uint64_t order) except -1:
        if self.has_repeated and self.array is None:
            self.array, self.order, self.copied = new_array(&self.view, None), order, 0

    cdef void read_ahead(self, char* source, Py_ssize_t nbytes) noexcept:
        """Copies the first bytes of what may turn out to be the array's values."""
        if self.array is not None and self.copied < nbytes <= self.view.nbytes:
            copy(self.view.data + self.copied, source + self.copied, nbytes - self.copied)
            self.source, self.copied = source, nbytes

    cdef inline object take(self, View* view, uint64_t order, char* values, Py_ssize_t* copied):
        """Gives a new array like `view`, which has `copied` of its `values`. Sets `view.data`."""
        array, self.array = self.array, None
        own = &self.view
        cdef bint is_same = own.ndim == view.ndim and own.dtype == view.dtype
        is_same &= own.is_tensor == view.is_tensor and own.shape != NULL
        for dim in range(view.ndim):
            is_same &= self.shape[dim] == view.shape[dim]
            self.shape[dim] = view.shape[dim]
        if is_same and array is not None and order == self.order:
            view.data, copied[0] = own.data, self.copied if values == self.source else 0
            return array
        self.view, self.has_repeated = view[0], False
        own.shape = &self.shape[0]
        array = new_array(view, None)
        self.has_repeated = is_same
        return array


cdef object new_buffer(cnp.npy_intp nbytes):
    if nbytes < POOLED:
        return cnp.PyArray_SimpleNew(1, &nbytes, cnp.NPY_UINT8)
    return allocate((nbytes,), BYTE)


cdef tuple shape_of(View* view):
    return tuple([view.shape[dim] for dim in range(view.ndim)])


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Bytes:
    """Some bytes of an owner, which this keeps alive."""
    cdef object owner
    cdef char* data
    cdef Py_ssize_t nbytes
    cdef bint is_writable

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, not self.is_writable, flags)
        Py_DECREF(None)  # which Cython had made the buffer's object


cdef inline Bytes bytes_at(char* data, Py_ssize_t nbytes, owner, bint is_writable):
    cdef Bytes made = Bytes.__new__(Bytes)
    made.owner, made.data, made.nbytes, made.is_writable = owner, data, nbytes, is_writable
    return made


cdef object window(char* data, Py_ssize_t nbytes, owner, bint is_writable):
    """Gives a memoryview of these bytes, which keeps `owner` alive."""
    return PyMemoryView_FromObject(bytes_at(data, nbytes, owner, is_writable))


cdef char* start_of(buffer, Py_ssize_t* nbytes) except? NULL:
    """Finds the bytes of a contiguous array, a memoryview of bytes, or a string of bytes."""
    if type(buffer) is Bytes:
        nbytes[0] = (<Bytes>buffer).nbytes
        return (<Bytes>buffer).data
    if type(buffer) is memoryview:
        found = PyMemoryView_GET_BUFFER(buffer)
        if found.ndim == 1 and found.strides[0] == found.itemsize:
            nbytes[0] = found.len
            return <char*>found.buf
    elif cnp.PyArray_Check(buffer):
        if cnp.PyArray_IS_C_CONTIGUOUS(buffer):
            nbytes[0] = cnp.PyArray_NBYTES(buffer)
            return cnp.PyArray_BYTES(buffer)
    else:
        nbytes[0] = len(buffer)
        return <char*>buffer
    raise TypeError("a buffer is strided")


cdef char* exactly(buffer, Py_ssize_t nbytes) except? NULL:
    """Finds the bytes of a buffer that must have this length."""
    cdef Py_ssize_t length
    data = start_of(buffer, &length)
    if length != nbytes:
        raise ProtocolError("a frame's bytes do not match its header")
    return data


cdef inline void copy(char* into, char* start, Py_ssize_t nbytes) noexcept nogil:
    # On AMD's processors, a long memcpy is ten times slower if the target is a few bytes further
    # into its page than the source.
    while nbytes > 2048 and 0 < (into - start) & 4095 < 64:
        memcpy(into, start, 2048)
        into, start, nbytes = into + 2048, start + 2048, nbytes - 2048
    if nbytes:
        memcpy(into, start, nbytes)


cdef struct Extent:
    char* start
    Py_ssize_t nbytes


cdef int by_start(const void* this, const void* that) noexcept nogil:
    a, b = (<Extent*>this).start, (<Extent*>that).start
    return (a > b) - (a < b)


cdef bint overlap(Extent* extents, Py_ssize_t count) noexcept:
    """Sorts runs of bytes, none of them empty, and says whether any two share a byte."""
    if count > 1:
        qsort(extents, count, sizeof(Extent), by_start)
    for at in range(1, count):
        if extents[at - 1].start + extents[at - 1].nbytes > extents[at].start:
            return True
    return False


cdef inline bytearray new_bytearray(Py_ssize_t nbytes):
    # In two steps: if CPython 3.11 has no memory to do it in one, it calls `sys.excepthook`.
    cdef bytearray made = PyByteArray_FromStringAndSize(NULL, 0)
    PyByteArray_Resize(made, nbytes)
    return made
