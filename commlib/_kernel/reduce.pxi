# Reductions on the host, over the engine's own messages. Values are added straight out of the
# route's buffer, by NumPy's own loops.
#
# Few values *ride* on the agreement, and every rank adds them in the order of the ranks. Of more,
# each element is computed on one rank and copied to the others. Either way all get the same bits.

cdef enum Step:
    READ_SOURCE, READ_TARGET, WRITE_TARGET, ADD_TO_SOURCE, ADD_TO_TARGET

cdef enum:
    RING_FROM = 32 << 10  # bytes for each rank, below which a tree's fewer steps beat a ring
    IN_FLIGHT = 3  # pieces, for each step of the ring


@cython.final
cdef class Arithmetic:
    """One of NumPy's binary functions, for one dtype."""
    cdef cnp.PyUFuncGenericFunction loop
    cdef void* data
    cdef Py_ssize_t itemsize

    def __init__(self, cnp.ufunc function not None, cnp.dtype dtype not None):
        self.itemsize = dtype.itemsize
        for at in range(function.ntypes):
            if function.types[3 * at] == function.types[3 * at + 1] == function.types[3 * at + 2] == dtype.num:
                self.loop, self.data = function.functions[at], function.data[at]
                break
        if self.loop == NULL:
            raise TypeError(f"this NumPy has no loop for {function.__name__} on {dtype}")

    cdef inline void apply(self, char* into, char* left, char* right, Py_ssize_t nbytes, bint is_one) noexcept:
        cdef char* operands[3]
        cdef cnp.npy_intp count = nbytes // self.itemsize
        cdef cnp.npy_intp[3] steps = [self.itemsize, 0 if is_one else self.itemsize, self.itemsize]
        operands[0], operands[1], operands[2] = left, right, into
        self.loop(operands, &count, steps, self.data)


@cython.final
cdef class Run(Content):
    """Arrays of one dtype that are reduced as one, laid end to end. It travels in pieces."""
    cdef list spans
    cdef Arithmetic arithmetic
    cdef Py_ssize_t nbytes, start, stop  # the last two bound the present piece
    cdef Step step

    def __init__(self, source, target, Arithmetic arithmetic not None):
        """Takes aligned, contiguous arrays, which are either the same or apart."""
        cdef Span span = Span.__new__(Span)
        span.source_owner, span.source = source, start_of(source, &span.nbytes)
        span.target_owner, span.target = target, exactly(target, span.nbytes)
        self.spans, self.arithmetic, self.nbytes = [span], arithmetic, span.nbytes

    cdef inline Run piece(self, Py_ssize_t start, Py_ssize_t stop, Step step):
        self.start, self.stop, self.step = start, min(stop, self.nbytes), step
        return self

    cdef int write(self, Encoder encoder) except -1:
        encoder.array_bytes = self.stop - self.start
        self.apply(encoder.take(self.stop - self.start))

    cdef int read(self, Decoder decoder) except -1:
        if decoder.end - decoder.at != self.stop - self.start:
            raise ProtocolError("a piece of a reduction has the wrong length")
        self.apply(decoder.at)

    cdef int apply(self, char* buffer) except -1:
        """Takes the present step between the present piece and a buffer."""
        cdef Py_ssize_t at = self.start, index = 0, high = len(self.spans) - 1, nbytes
        while index < high:  # to the last span that starts no later than the piece
            middle = (index + high + 1) // 2
            index, high = (middle, high) if (<Span>self.spans[middle]).start <= at else (index, middle - 1)
        while at < self.stop:
            span = <Span>self.spans[index]
            source, target = span.source + (at - span.start), span.target + (at - span.start)
            nbytes = min(span.start + span.nbytes, self.stop) - at
            if self.step == READ_SOURCE or self.step == READ_TARGET:
                copy(buffer, source if self.step == READ_SOURCE else target, nbytes)
            elif self.step == WRITE_TARGET:
                copy(target, buffer, nbytes)
            else:
                self.arithmetic.apply(target, source if self.step == ADD_TO_SOURCE else target, buffer, nbytes, False)
            at, buffer, index = at + nbytes, buffer + nbytes, index + 1

    def reduce(self, Task task not None, root):
        """Gives the steps that reduce the run to `root`, or to every rank if that is None."""
        cdef Span span
        if task.size == 1:
            for span in self.spans:
                memmove(span.target, span.source, span.nbytes)
            return ()
        is_small = self.nbytes < RING_FROM * task.size and task.size > 2
        return self.up_and_down(task, root) if is_small else self.around(task)

    def around(self, Task task):
        """Each piece goes round the ranks twice: first to gather its terms, and then to be known."""
        cdef Py_ssize_t size = task.size, first = 0, step, stripe, start
        cdef Py_ssize_t piece = min(task.group.piece_bytes or 192 << 10, (self.nbytes // size + 64) & -64)
        while first < self.nbytes:
            sends = []
            for step in range(2 * size - 1):
                for stripe in range(IN_FLIGHT):
                    start = first + (stripe * size + (task.rank - step + 2 * size) % size) * piece
                    if start >= self.nbytes:
                        continue
                    if step:
                        receive = task.receive_note(task.rank - 1)
                        yield [receive]
                        task.read_note(self.piece(start, start + piece, ADD_TO_SOURCE if step < size else WRITE_TARGET), receive)
                    if step < 2 * size - 2:
                        sends.append(task.send_note(self.piece(start, start + piece, READ_TARGET if step else READ_SOURCE), task.rank + 1))
            yield sends
            first += IN_FLIGHT * size * piece

    def up_and_down(self, Task task, root):
        """Adds up a binomial tree, and for an all_reduce hands the result down again."""
        cdef Py_ssize_t size = task.size, place = (task.rank - (root or 0) + size) % size, step
        cdef Py_ssize_t reach = place & -place or size
        cdef bint has_sum = False
        children = [1 << k for k in range(31) if 1 << k < min(reach, size - place)]
        for step in children:
            receive = task.receive_note(task.rank + step)
            yield [receive]
            task.read_note(self.piece(0, self.nbytes, ADD_TO_TARGET if has_sum else ADD_TO_SOURCE), receive)
            has_sum = True
        if place:
            yield [task.send_note(self.piece(0, self.nbytes, READ_TARGET if has_sum else READ_SOURCE), task.rank - reach)]
        if root is None:
            if place:
                receive = task.receive_note(task.rank - reach)
                yield [receive]
                task.read_note(self.piece(0, self.nbytes, WRITE_TARGET), receive)
            self.piece(0, self.nbytes, READ_TARGET)
            yield [task.send_note(self, task.rank + step) for step in reversed(children)]


cpdef bytes riding_note(list runs, bytes tail):
    """Gives the runs' values, each padded to 16 bytes, and then `tail`."""
    cdef Run run
    cdef Py_ssize_t at = 0
    for run in runs:
        at += run.nbytes + 15 & -16
    note = PyBytes_FromStringAndSize(NULL, at + len(tail))
    into = PyBytes_AS_STRING(note)
    for run in runs:
        run.piece(0, run.nbytes, READ_SOURCE).apply(into)
        memset(into + run.nbytes, 0, -run.nbytes & 15)
        into += run.nbytes + 15 & -16
    copy(into, tail, len(tail))
    return note


cpdef add_notes(list runs, dict notes, int size):
    """Reduces every rank's `riding_note` into the runs' targets. It works in rank 0's note."""
    cdef Run run
    cdef Py_ssize_t at = 0
    cdef bytes note, total = notes.get(0, b"")
    for run in runs:
        for rank in range(size):
            note = notes.get(rank, b"")
            if len(note) < at + (run.nbytes + 15 & -16):
                raise ProtocolError("a rank's part of a reduction has the wrong length")
            if rank:
                run.arithmetic.apply(<char*>total + at, <char*>total + at, <char*>note + at, run.nbytes, False)
        run.piece(0, run.nbytes, WRITE_TARGET).apply(<char*>total + at)
        at += run.nbytes + 15 & -16


@cython.final
cdef class PlainReduction:
    """An all_reduce of a plain tree. It sends what `collectives.Reduce` would, by the same plan."""
    cdef object plan, result
    cdef list runs, tensors
    cdef bint rides, agrees

    def exchange(self, Task task not None):
        cdef Agreement agreement
        cdef Run run
        if self.agrees:
            agreement = Agreement.__new__(Agreement)
            agreement.set_up(task, self.plan.signature, riding_note(self.runs, b"") if self.rides else None)
            yield from agreement.rounds()
            if self.rides:
                add_notes(self.runs, agreement.notes, task.size)
                return
        for run in self.runs:
            yield from run.reduce(task, None)

    def finish(self, is_waiter):
        cdef Arithmetic divide
        cdef Span span
        for run, (divide, divisor) in zip(self.runs, self.plan.divisions) if self.plan.divisions else ():
            for span in (<Run>run).spans:
                divide.apply(span.target, span.target, cnp.PyArray_BYTES(divisor), span.nbytes, True)
        note_changes(self.tensors)
        return self.result


cpdef PlainReduction plain_reduction(Group group, obj, op, out, check):
    """Prepares an all_reduce, if `obj` and `out` are plain and the group has a plan for them."""
    cdef char[512] room
    cdef Span span
    cdef Run run
    encoder = new_encoder(room, sizeof(room), group.engine.limit)
    encoder.is_header, encoder.spans = True, []
    try:
        encoder.tree(obj, 0)
        header = encoder.start[:encoder.size]
        plan = group.plans.get((header, op, "all_reduce", None))
        if plan is None or plan.runs is None or not (plan.rides or group.piece_bytes):
            return None
        decoder = header_decoder(header)
        decoder.spans = encoder.spans
        result = decoder.tree(ABSENT if out is None else out, 0)
        for span in encoder.spans:
            if out is not None and span.source != span.target:
                if type(out) not in (dict, list, tuple):
                    decoder.note_extent(span.target, span.nbytes)
                decoder.note_extent(span.source, span.nbytes)
        decoder.finish()
    except Exception as error:
        leave_to_python(error)
        return None
    cdef PlainReduction reduction = PlainReduction.__new__(PlainReduction)
    reduction.plan, reduction.result, reduction.tensors = plan, result, decoder.tensors
    reduction.runs, reduction.rides = [], plan.rides
    reduction.agrees = reduction.rides or check
    for members, arithmetic in plan.runs:
        run = Run.__new__(Run)
        run.spans, run.arithmetic = [encoder.spans[index] for index in members], arithmetic
        for span in run.spans:
            if (<size_t>span.source | <size_t>span.target) % min(run.arithmetic.itemsize, 8):
                return None
            span.start = run.nbytes
            run.nbytes += span.nbytes
        reduction.runs.append(run)
    return reduction
