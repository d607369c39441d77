# A tree to a frame and back, in one pass, in a given buffer. docs/wire-format.md has the layout.
#
# The codec reads and builds plain trees by itself: dicts, lists and tuples of plain arrays and
# Python's own scalars. `commlib.trees` takes any other tree apart into an outline, leaves and
# scalars, which the codec writes as the same nodes.

cdef enum Node:
    NONE, FALSE, TRUE, INT, UINT, FLOAT, STR, BYTES, EXTENSION
    LIST, TUPLE, DICT, STATE_DICT, CLASS, ARRAY, TIE

cdef enum:
    SMALL = 64 << 10  # an array up to this size travels in the frame; a larger one is a payload
    PADDED = 8 << 10  # from this size, the values in a frame lie between two gaps
    MAX_DEPTH = 100
    MAX_NODES = 2000000
    LINE = 64
    TORCH = 1  # an array's place is its framework's code, with these two bits
    ON_GPU = 4
    ON_LINK = 8
    SPELLED_OUT = 255  # in place of a dtype's code: its name follows

cdef packed struct Word:  # at any place in a frame
    int64_t value

cdef Py_ssize_t VAST = <Py_ssize_t>1 << 62  # no array and no message has this many bytes
cdef object ABSENT = object()  # no `out`, where None is a leaf like any other


@cython.final
cdef class Leaf:
    """One array of a message, without its values."""
    cdef readonly object format
    cdef readonly tuple shape
    cdef readonly Py_ssize_t nbytes
    cdef readonly Py_ssize_t offset  # of a small array's values, in the frame that it came in
    cdef public object adapter, array, data  # on the sender; `data` is a buffer of its values

    def __init__(self, format, tuple shape not None, Py_ssize_t nbytes):
        self.format, self.shape, self.nbytes = format, shape, nbytes

    @property
    def spec(self):
        return self.format.framework, self.format.name, self.shape, self.format.on_gpu


@cython.final
@cython.no_gc
cdef class Span:
    """An array that is reduced where it lies, and the array for its result."""
    cdef object source_owner, target_owner
    cdef char* source
    cdef char* target
    cdef Py_ssize_t start, nbytes  # `start` counts the bytes of the arrays before it in its run
    cdef size_t alignment  # that its arithmetic needs


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Encoder:
    """Writes into the buffer that it is given, and moves to its own if that is too short."""
    cdef char* start
    cdef Py_ssize_t size, room, limit
    cdef Route route  # whose buffer it was given, if it is to write values there
    cdef bytearray spare
    cdef bint is_header  # leave out the values of arrays and scalars
    cdef bint is_outline  # the tree is from `commlib.trees`, so Python may convert its scalars
    cdef list payloads
    cdef list spans  # to describe a reduction's arrays in, with more added as needed
    cdef dict ties
    cdef Py_ssize_t nodes, arrays, array_bytes, scalar_bytes

    cdef inline char* take(self, Py_ssize_t nbytes) except NULL:
        if nbytes > self.room - self.size:
            self.grow(nbytes)
        self.size += nbytes
        return self.start + self.size - nbytes

    cdef int grow(self, Py_ssize_t nbytes) except -1:
        if self.size + nbytes - 4096 > self.limit:
            raise NotPlain  # Python words the refusal
        self.room = max(self.size + nbytes + 128, 2 * self.size)
        if self.spare is None:
            self.spare = new_bytearray(self.room)
            copy(PyByteArray_AS_STRING(self.spare), self.start, self.size)
        else:
            PyByteArray_Resize(self.spare, self.room)
        self.start = PyByteArray_AS_STRING(self.spare)

    cdef bytearray written(self):
        """Gives up the encoder's own buffer, cut to what has been written."""
        PyByteArray_Resize(self.spare, self.size)
        self.start = PyByteArray_AS_STRING(self.spare)
        return self.spare

    cdef inline int number(self, uint64_t number) except -1:
        write_number(self.take(width_of(number)), number)

    cdef inline int node(self, Node kind, uint64_t number) except -1:
        at = self.take(1 + width_of(number))
        at[0] = kind
        write_number(at + 1, number)

    cdef inline int text(self, Node kind, Py_ssize_t length, const char* data) except -1:
        at = self.take(1 + width_of(length) + length)
        at[0] = kind
        memcpy(write_number(at + 1, length), data, length)

    cdef inline int branch(self, Node kind, Py_ssize_t count, int depth) except -1:
        self.nodes += count
        if depth >= MAX_DEPTH or self.nodes > MAX_NODES:
            raise NotPlain
        self.node(kind, count)

    cdef int tree(self, obj, int depth) except -1:
        """Writes a plain tree, or raises NotPlain."""
        if type(obj) is cnp.ndarray:
            self.array(obj, depth)
        elif type(obj) is dict:
            self.mapping(<dict>obj, depth)
        elif type(obj) is list or type(obj) is tuple:
            count = len(obj)
            self.branch(LIST if type(obj) is list else TUPLE, count, depth)
            for index in range(count):
                self.tree(obj[index], depth + 1)
        elif not self.value(obj):
            self.array(obj, depth)

    cdef inline int mapping(self, dict items, int depth) except -1:
        cdef Py_ssize_t count = len(items), place = 0
        cdef PyObject* key
        cdef PyObject* item
        self.branch(DICT, count, depth)
        for _ in range(count):
            if not PyDict_Next(items, &place, &key, &item):
                break
            value = <object>item
            self.key(<object>key, depth)
            self.tree(value, depth + 1)
            count -= 1
        if count or PyDict_Next(items, &place, NULL, NULL):
            raise RuntimeError("dictionary changed size during iteration")

    cdef inline bint value(self, obj) except -1:
        """Writes a scalar leaf, for which a header has only a None. False if it is no scalar."""
        before = self.size
        if not self.scalar(obj):
            return False
        self.scalar_bytes += self.size - before
        if self.is_header:
            self.size = before
            self.take(1)[0] = NONE
        return True

    cdef inline int key(self, key, int depth) except -1:
        if type(key) is str and PyUnicode_IS_ASCII(key):
            self.text(STR, PyUnicode_GET_LENGTH(key), <char*>PyUnicode_DATA(key))
        elif type(key) is tuple and depth < MAX_DEPTH:
            self.tuple_key(key, depth + 1)
        elif not self.scalar(key):
            raise NotPlain

    cdef int tuple_key(self, tuple key, int depth) except -1:
        self.node(TUPLE, len(key))
        for part in key:
            self.key(part, depth)

    cdef bint scalar(self, obj) except -1:
        cdef Py_ssize_t count
        cdef int overflow
        cdef double real
        if type(obj) is str:
            text = PyUnicode_AsUTF8AndSize(obj, &count)
            if text != NULL:
                self.text(STR, count, text)
                return True
            PyErr_Clear()  # it has a lone surrogate
        elif type(obj) is int:
            integer = PyLong_AsLongLongAndOverflow(obj, &overflow)
            if not overflow:
                self.node(INT if integer < 0 else UINT, ~integer if integer < 0 else integer)
                return True
        elif type(obj) is float:
            real = obj
            self.take(1)[0] = FLOAT
            memcpy(self.take(8), &real, 8)
            return True
        elif type(obj) is bytes:
            self.text(BYTES, len(<bytes>obj), PyBytes_AS_STRING(obj))
            return True
        elif obj is None or type(obj) is bool:
            self.take(1)[0] = NONE if obj is None else TRUE if obj is True else FALSE
            return True
        return self.is_outline and self.extended(obj)

    cdef bint extended(self, obj) except -1:
        obj = obj if type(obj) is Ext else extension(obj)
        data = bytes(obj.data)
        self.text(EXTENSION, len(data), PyBytes_AS_STRING(data))
        self.number(obj.code)
        return True

    cdef int array(self, obj, int depth) except -1:
        cdef View view
        cdef Span span
        look_at(obj, &view)
        if view.nbytes > SMALL and depth and self.is_tied(&view):
            return 0
        head = self.take(4)
        head[0], head[1], head[2], head[3] = ARRAY, view.is_tensor, view.dtype, view.ndim
        for dim in range(view.ndim):
            self.number(view.shape[dim])
        self.arrays += 1
        self.array_bytes += view.nbytes
        if self.spans is not None:
            if self.arrays > len(self.spans):
                self.spans.append(Span.__new__(Span))
            span = <Span>self.spans[self.arrays - 1]
            span.source_owner, span.source, span.nbytes = obj, view.data, view.nbytes
        elif self.is_header:
            pass
        elif view.nbytes > SMALL:
            self.add_payload(bytes_at(view.data, view.nbytes, obj, view.is_writable))
        else:
            self.values(view.data, view.nbytes)

    cdef inline int values(self, char* data, Py_ssize_t nbytes) except -1:
        if nbytes >= PADDED:
            return self.long_values(data, nbytes)
        copy(self.take(nbytes), data, nbytes)

    cdef int long_values(self, char* data, Py_ssize_t nbytes) except -1:
        """Places values in a route as they lie in their cache lines, which speeds the copy up."""
        at = self.take(nbytes + LINE)
        memset(at, 0, LINE)
        memset(at + nbytes, 0, LINE)
        if self.spare is not None:
            copy(at + 1, data, nbytes)
        else:
            at[0] = data - at - 1 & LINE - 1
            self.route.fill(at + 1 + at[0], data, nbytes, self.arrays == 1)

    cdef int add_payload(self, memory) except -1:
        if self.payloads is None:
            self.payloads = []
        self.payloads.append(memory)

    cdef bint is_tied(self, View* view) except -1:
        """Writes a reference to a large array that has come before, such as a tied weight."""
        if self.ties is None:
            self.ties = {}
        identity = <size_t>view.data, view.dtype, view.is_tensor, shape_of(view)
        cdef Py_ssize_t first = self.ties.setdefault(identity, self.arrays)
        if first != self.arrays:
            self.node(TIE, first)
        return first != self.arrays

    cdef int outline(self, node, list leaves, list scalars, bint direct) except -1:
        """Writes a tree that Python has taken apart."""
        cdef Py_ssize_t index
        if type(node) is int:
            index = node
            if index < 0:
                return self.value(None if scalars is None else scalars[~index])
            if index < self.arrays:
                return self.node(TIE, index)
            return self.leaf(leaves[index], direct)
        items, keys = node.items, None
        if type(node) is DictNode:
            keys = node.keys
            self.node(DICT if node.metadata is None else STATE_DICT, len(items))
            if node.metadata is not None:
                self.scalar(node.metadata)
        elif type(node) is ClassNode:
            keys = node.fields
            self.node(CLASS, len(items))
            self.scalar(node.name)
            self.scalar(node.static)
        else:
            self.node(LIST if type(node) is ListNode else TUPLE, len(items))
        for index in range(len(items)):
            if keys is not None:
                self.key(keys[index], 0)
            self.outline(items[index], leaves, scalars, direct)

    cdef int leaf(self, Leaf leaf, bint direct) except -1:
        cdef bytes code = leaf.format.code
        head = self.take(1 + len(code))
        head[0] = ARRAY
        memcpy(head + 1, <char*>code, len(code))
        cdef bint on_link = direct and head[1] & ON_GPU
        head[1] |= ON_LINK * on_link
        self.number(len(leaf.shape))
        for length in leaf.shape:
            self.number(length)
        self.arrays += 1
        self.array_bytes += leaf.nbytes
        if self.is_header or on_link or not leaf.nbytes:
            pass
        elif leaf.nbytes > SMALL:
            self.add_payload(bytes_at(exactly(leaf.data, leaf.nbytes), leaf.nbytes, leaf, False))
        else:
            self.values(exactly(leaf.data, leaf.nbytes), leaf.nbytes)


cdef inline Py_ssize_t width_of(uint64_t number) noexcept:
    return 1 if number < 128 else (70 - leading_zeros(number)) // 7


cdef inline char* write_number(char* at, uint64_t number) noexcept:
    """Writes seven bits to a byte, lowest first. The top bit says that more follow."""
    while number > 127:
        at[0] = number & 127 | 128
        at, number = at + 1, number >> 7
    at[0] = number
    return at + 1


cdef inline Encoder new_encoder(char* start, Py_ssize_t room, Py_ssize_t limit):
    cdef Encoder encoder = Encoder.__new__(Encoder)
    encoder.start, encoder.room, encoder.limit = start, room, limit
    return encoder


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Decoder:
    """Trusts no byte, and reads each length only once, as a neighbour could still change it."""
    cdef char* start
    cdef char* at
    cdef char* end
    cdef bint is_header  # the values of arrays are absent
    cdef bint is_dry  # compare the tree with `out`, and leave that alone
    cdef Word* sizes  # of the message's host payloads
    cdef Py_ssize_t count_of_sizes
    cdef list buffers  # where those land, as far as that is settled
    cdef bint may_lend  # whether a payload may land straight in `out`
    cdef object modes  # torch's settings where the receive began, if that was not here
    cdef Forecast forecast  # for the first array, with the receive's place in the order
    cdef uint64_t order
    cdef list spans, tensors  # the arrays of a reduction; the tensors of `out` that were filled
    cdef dict large  # the arrays that a tie may name
    cdef Encoder extents  # of `out`'s arrays and containers
    cdef Py_ssize_t nodes, keys, arrays, payloads, array_bytes
    cdef list leaves, scalars, classes  # what `describe` has found
    cdef bint direct, may_import

    cdef inline char* take(self, uint64_t nbytes) except NULL:
        if nbytes > <uint64_t>(self.end - self.at):
            refuse_header("ends too soon")
        start = self.at
        self.at += nbytes
        return start

    cdef inline char* values(self, Py_ssize_t nbytes) except NULL:
        if nbytes < PADDED:
            return self.take(nbytes)
        at = self.take(nbytes + LINE)
        return at + 1 + (at[0] & LINE - 1)

    cdef inline int byte(self) except -1:
        return <uint8_t>self.take(1)[0]

    cdef inline Py_ssize_t number(self) except -1:
        first = self.byte()
        return first if first < 128 else self.long_number(first & 127)

    cdef Py_ssize_t long_number(self, uint64_t number) except -1:
        cdef uint64_t byte
        cdef int shift = 7
        while shift < 63:
            byte = self.byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
            shift += 7
        refuse_header("has too long a number")

    cdef inline Py_ssize_t branch(self, int depth) except -1:
        count = self.number()
        if depth >= MAX_DEPTH or count > MAX_NODES - self.nodes or count > self.end - self.at:
            refuse_header("has too deep or too large a tree")
        self.nodes += count
        return count

    cdef object scalar(self, int kind):
        cdef double real
        if kind <= TRUE:
            return None if kind == NONE else kind == TRUE
        if kind == FLOAT:
            memcpy(&real, self.take(8), 8)
            return real
        if kind > EXTENSION:
            refuse_header("has a node of no known kind")
        count = self.number()
        if kind <= UINT:
            return count if kind == UINT else ~count
        data = self.take(count)
        if kind == STR:
            return PyUnicode_DecodeUTF8(data, count, NULL)
        if kind == BYTES:
            return data[:count]
        if self.leaves is None:
            raise NotPlain
        return restore(self.number(), memoryview(data[:count]))

    cdef inline object key(self, int depth):
        kind = self.byte()
        if kind != STR:
            return self.other_key(kind, depth)
        length = self.number()
        self.keys += 1
        return key_text(self.take(length), length, self.keys)

    cdef object other_key(self, int kind, int depth):
        if kind != TUPLE or depth >= MAX_DEPTH:
            return self.scalar(kind)
        return tuple([self.key(depth + 1) for _ in range(self.number())])

    cdef int shape(self, View* view, Py_ssize_t itemsize) except -1:
        cdef bint is_empty = False
        view.ndim, view.nbytes = self.byte(), itemsize
        if view.ndim > MAX_DIMS:
            refuse_header("has an array of too many dimensions")
        for dim in range(view.ndim):
            length = view.shape[dim] = self.number()
            is_empty |= length == 0
            if overflows(view.nbytes, length or 1, &view.nbytes) or view.nbytes >= VAST:
                refuse_header("has an array that is too large to exist")
        view.nbytes *= not is_empty
        if view.nbytes >= VAST - self.array_bytes:
            refuse_header("has arrays that are too large to exist")
        self.array_bytes += view.nbytes
        self.arrays += 1

    cdef Py_ssize_t payload(self, Py_ssize_t nbytes) except -1:
        """Gives the number of the next host payload, which must have this size."""
        if self.payloads == self.count_of_sizes or self.sizes[self.payloads].value != nbytes:
            raise ProtocolError("a frame's payloads do not match its header")
        self.payloads += 1
        return self.payloads - 1

    cdef int finish(self) except -1:
        if self.at != self.end or self.payloads != self.count_of_sizes:
            raise ProtocolError("a frame's bytes do not match its header")
        if self.has_overlap():
            raise NotPlain

    cdef inline bint has_overlap(self) except -1:
        extents = self.extents
        if extents is None:
            return False
        return overlap(<Extent*>extents.start, extents.size // sizeof(Extent))

    cdef int note_extent(self, char* start, Py_ssize_t nbytes) except -1:
        if self.extents is None:
            self.extents = new_encoder(NULL, 0, VAST)
        if nbytes:
            (<Extent*>self.extents.take(sizeof(Extent)))[0] = Extent(start, nbytes)

    cdef inline object tree(self, out, int depth):
        """Builds a plain tree, or fills a plain `out` that matches it. Else it raises NotPlain."""
        kind = self.byte()
        if kind == ARRAY:
            return self.array(out, depth)
        if kind >= LIST:
            return self.container(kind, out, depth)
        if not (out is ABSENT or is_scalar(out)):
            raise NotPlain
        return self.scalar(kind)

    cdef object container(self, int kind, out, int depth):
        if kind == TIE and out is ABSENT and self.large is not None:
            return self.large[self.number()]
        if kind > DICT:
            raise NotPlain
        count = self.branch(depth)
        if out is not ABSENT:
            container = dict if kind == DICT else list if kind == LIST else tuple
            if type(out) is not container or len(out) != count:
                raise NotPlain
            if self.is_dry and depth and count and kind != TUPLE:
                self.note_extent(<char*><PyObject*>out, 1)  # it may stand in two places
        if kind != DICT:
            return self.sequence(kind == TUPLE, count, out, depth + 1)
        items = self.new_dict(count, depth) if out is ABSENT else self.fill_dict(out, depth)
        if len(items) != count:
            raise NotPlain
        return items

    cdef inline dict new_dict(self, Py_ssize_t count, int depth):
        items = {}
        for _ in range(count):
            key = self.key(depth)
            items[key] = self.tree(ABSENT, depth + 1)
        return items

    cdef dict fill_dict(self, dict out, int depth):
        for _ in range(len(out)):
            key = self.key(depth)
            old = out[key]
            new = self.tree(old, depth + 1)
            if new is not old and not self.is_dry:
                out[key] = new
        return out

    cdef object sequence(self, bint is_tuple, Py_ssize_t count, out, int depth):
        if out is ABSENT:
            items = [self.tree(ABSENT, depth) for _ in range(count)]
            return tuple(items) if is_tuple else items
        for index in range(count):
            old = out[index]
            new = self.tree(old, depth)
            if is_tuple and is_scalar(new):
                raise NotPlain  # the tuple would have to be built anew
            if new is not old and not self.is_dry:
                out[index] = new
        return out

    cdef object array(self, out, int depth):
        cdef int64_t[MAX_DIMS] shape
        cdef View sent, own
        cdef Span span
        cdef Py_ssize_t copied = 0
        place = self.byte()
        sent.shape, sent.is_tensor, sent.dtype = &shape[0], place == TORCH, self.byte()
        if place > TORCH or sent.dtype >= DTYPE_COUNT:
            raise NotPlain
        self.shape(&sent, ITEMSIZES[sent.dtype])
        cdef bint is_payload = sent.nbytes > SMALL and not self.is_header
        values = NULL if is_payload or self.is_header else self.values(sent.nbytes)
        if out is ABSENT:
            array = self.fresh(&sent, is_payload, values, &copied)
            own = sent
            if sent.nbytes > SMALL and depth:
                if self.large is None:
                    self.large = {}
                self.large[self.arrays - 1] = array
        else:
            array = out
            look_at(out, &own)
            if not (own.is_writable and own.dtype == sent.dtype and own.ndim == sent.ndim):
                raise NotPlain
            if own.ndim and memcmp(own.shape, sent.shape, 8 * own.ndim):
                raise NotPlain
            self.fill(out, &own, is_payload, depth)
        if values != NULL and (out is ABSENT or not self.is_dry):
            copy(own.data + copied, values + copied, own.nbytes - copied)
        if self.spans is not None:
            span = <Span>self.spans[self.arrays - 1]
            span.target_owner, span.target = array, own.data
        return array

    cdef object fresh(self, View* view, bint is_payload, char* values, Py_ssize_t* copied):
        """Makes a new array. A large one sits on its payload's buffer, which may be parked."""
        if view.is_tensor and self.modes is not None:
            if self.modes != current_modes():
                raise NotPlain
            self.modes = None
        if view.nbytes <= SMALL:
            return self.unpooled(view, values, copied)
        number = self.payload(view.nbytes) if is_payload else -1
        is_parked = is_payload and number < len(self.buffers)
        if is_parked:
            buffer = self.buffers[number]
        elif view.is_tensor:
            buffer = new_buffer(view.nbytes)
        elif view.nbytes < POOLED:
            buffer = self.unpooled(view, values, copied)
        else:
            buffer = allocate(shape_of(view), numpy_dtype(view.dtype))
        if is_payload and not is_parked:
            self.buffers.append(buffer)
        view.data = exactly(buffer, view.nbytes)
        return new_array(view, buffer) if is_parked or view.is_tensor else buffer

    cdef inline object unpooled(self, View* view, char* values, Py_ssize_t* copied):
        if self.arrays == 1 and self.forecast is not None:
            return self.forecast.take(view, self.order, values, copied)
        return new_array(view, None)

    cdef int fill(self, out, View* view, bint is_payload, int depth) except -1:
        """Notes an array of `out`. It finds the array's payload a buffer, or copies it from one."""
        if self.is_dry and depth:
            self.note_extent(view.data, view.nbytes)
        if view.is_tensor:
            if self.tensors is None:
                self.tensors = []
            self.tensors.append(out)
        if not is_payload:
            return 0
        number = self.payload(view.nbytes)
        if number == len(self.buffers):
            self.buffers.append(window(view.data, view.nbytes, out, True) if self.may_lend
                                else new_buffer(view.nbytes))
        landed = exactly(self.buffers[number], view.nbytes)
        if landed != view.data and not self.is_dry:
            with nogil:
                memmove(view.data, landed, view.nbytes)

    cdef object describe(self, int depth):
        """Reads any tree as an outline, and lists its leaves, scalars and classes."""
        kind = self.byte()
        if kind < LIST or kind > TIE:
            self.scalars.append(self.scalar(kind))
            return -len(self.scalars)
        if kind == ARRAY:
            self.leaves.append(self.leaf())
            return self.arrays - 1
        if kind == TIE:
            index = self.number()
            if index >= self.arrays:
                refuse_header("names an array that does not exist")
            return index
        count = self.branch(depth)
        first = self.scalar(self.byte()) if kind >= STATE_DICT else None
        static = self.scalar(self.byte()) if kind == CLASS else None
        keys, items = [], []
        for _ in range(count):
            if kind >= DICT:
                keys.append(self.key(depth))
            items.append(self.describe(depth + 1))
        if kind < DICT:
            return ListNode(items) if kind == LIST else TupleNode(items)
        if kind == CLASS:
            node = ClassNode(items, first, keys, static)
        else:
            node = DictNode(items, keys, first)
        node.check()
        if kind == CLASS:
            self.classes.append(node)
        return node

    cdef Leaf leaf(self):
        cdef int64_t[MAX_DIMS] shape
        cdef View view
        place = self.byte()
        code, name = self.byte(), None
        if code == SPELLED_OUT:
            length = self.number()
            name = self.take(length)[:length]
        home = place & ~ON_LINK if place & ON_GPU else place
        format = format_for(home, code, name, self.may_import)
        view.shape = &shape[0]
        self.shape(&view, format.itemsize)
        leaf = Leaf(format, shape_of(&view), view.nbytes)
        if place & ON_LINK:
            self.direct = True
        elif self.is_header:
            pass
        elif view.nbytes > SMALL:
            self.payload(view.nbytes)
        else:
            leaf.offset = self.values(view.nbytes) - self.start
        return leaf

    cdef tuple description(self, bint may_import):
        self.leaves, self.scalars, self.classes, self.may_import = [], [], [], may_import
        tree = self.describe(0)
        self.finish()
        return tree, self.leaves, self.scalars, self.classes, self.direct


cdef int refuse_header(str fault) except -1:
    raise ProtocolError(f"a message's header {fault}")


cdef bint is_scalar(value) except -1:
    return value is None or type(value) in (int, float, bool, str, bytes)


cdef list RECENT_KEYS = [""] * 1024  # all in ASCII


cdef inline object key_text(char* data, Py_ssize_t length, size_t number):
    """Decodes a message's key of this number. One that recurs needs no memory, nor a new hash."""
    if not 0 < length <= 128:
        return PyUnicode_DecodeUTF8(data, length, NULL)
    place = number + 131 * length + 37 * <uint8_t>data[length - 1]
    text = <object>PySequence_Fast_ITEMS(RECENT_KEYS)[place % 1024]
    if PyUnicode_GET_LENGTH(text) != length or memcmp(PyUnicode_DATA(text), data, length):
        text = PyUnicode_DecodeUTF8(data, length, NULL)
        if PyUnicode_IS_ASCII(text):
            RECENT_KEYS[place % 1024] = text
    return text


cdef inline Decoder new_decoder(char* start, Py_ssize_t first, Py_ssize_t end):
    cdef Decoder decoder = Decoder.__new__(Decoder)
    decoder.start, decoder.at, decoder.end = start, start + first, start + end
    return decoder


cdef Decoder header_decoder(bytes header):
    decoder = new_decoder(header, 0, len(header))
    decoder.is_header = decoder.is_dry = True
    return decoder


cdef int leave_to_python(error) except -1:
    """Ends an attempt on a plain tree. Python's own attempt then says what is wrong."""
    if type(error) is not NotPlain and is_interrupt(error):
        raise error


cdef int note_changes(list tensors) except -1:
    """Makes a backward pass that saved these tensors' old values fail, as after any write."""
    if tensors is not None:
        ADAPTERS["torch"].changed(tensors)


def are_apart(list buffers not None):
    """True if no two of these contiguous buffers share a byte."""
    cdef Py_ssize_t nbytes
    decoder = new_decoder(NULL, 0, 0)
    for buffer in buffers:
        start = start_of(buffer, &nbytes)
        decoder.note_extent(start, nbytes)
    return not decoder.has_overlap()


def write_header(tree, list leaves not None, bint direct):
    """Gives an outlined message's tree, keys, dtypes and shapes, without any values."""
    encoder = new_encoder(NULL, 0, VAST)
    encoder.is_header = encoder.is_outline = True
    encoder.outline(tree, leaves, None, direct)
    return encoder.start[:encoder.size]


def describe_header(bytes header not None):
    return header_decoder(header).description(True)


def has_header(obj, bytes header not None, Py_ssize_t scalar_bytes):
    """True if `obj` is a plain tree with this header, whose scalars take at most so many bytes."""
    encoder = new_encoder(NULL, 0, len(header) + scalar_bytes)
    encoder.is_header = True
    try:
        encoder.tree(obj, 0)
    except NotPlain:
        return False
    return encoder.scalar_bytes <= scalar_bytes and encoder.start[:encoder.size] == header


def fits_header(out, bytes header not None):
    """True if `out` is a plain tree that a message with this header can fill."""
    decoder = header_decoder(header)
    try:
        decoder.tree(out, 0)
        decoder.finish()
    except (NotPlain, KeyError):
        return False
    return True
