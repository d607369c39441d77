# Reductions on the host, over the engine's own messages. Values are added straight out of the
# route's buffer, by NumPy's own loops.
#
# Few values *ride* on the agreement, and every rank adds them in the order of the ranks. Of more,
# each element is computed on one rank and copied to the others. Either way all get the same bits.

cdef extern from "numpy/ufuncobject.h":
    ctypedef struct PyUFuncObject:  # NumPy 2.6 no longer declares this field to Cython
        const char* types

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
            types = (<PyUFuncObject*><void*>function).types + 3 * at
            if types[0] == types[1] == types[2] == dtype.num:
                self.loop, self.data = function.functions[at], function.data[at]
                break
        if self.loop == NULL:
            raise TypeError(f"this NumPy has no loop for {function.__name__} on {dtype}")

    cdef inline void apply(
        self, char* into, char* left, char* right, Py_ssize_t nbytes, bint is_one
    ) noexcept:
        cdef char* operands[3]
        cdef cnp.npy_intp count = nbytes // self.itemsize
        cdef cnp.npy_intp[3] steps = [self.itemsize, 0 if is_one else self.itemsize, self.itemsize]
        operands[0], operands[1], operands[2] = left, right, into
        self.loop(operands, &count, steps, self.data)


@cython.final
@cython.no_gc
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
        into = encoder.take(self.stop - self.start)
        self.apply(into, encoder.route if encoder.spare is None else None)

    cdef int read(self, Decoder decoder) except -1:
        if decoder.end - decoder.at != self.stop - self.start:
            raise ProtocolError("a piece of a reduction has the wrong length")
        self.apply(decoder.at)

    cdef int apply(self, char* buffer, Route route=None) except -1:
        """Takes the present step between the present piece and a buffer, which may be a route's."""
        cdef Py_ssize_t at = self.start, index = 0, high = len(self.spans) - 1, nbytes
        while index < high:  # to the last span that starts no later than the piece
            middle = (index + high + 1) // 2
            if (<Span>self.spans[middle]).start <= at:
                index = middle
            else:
                high = middle - 1
        while at < self.stop:
            span = <Span>self.spans[index]
            source, target = span.source + (at - span.start), span.target + (at - span.start)
            nbytes = min(span.start + span.nbytes, self.stop) - at
            if self.step == READ_SOURCE or self.step == READ_TARGET:
                own = source if self.step == READ_SOURCE else target
                if route is not None and nbytes >= PADDED:
                    route.fill(buffer, own, nbytes, False)
                else:
                    copy(buffer, own, nbytes)
            elif self.step == WRITE_TARGET:
                copy(target, buffer, nbytes)
            else:
                own = source if self.step == ADD_TO_SOURCE else target
                self.arithmetic.apply(target, own, buffer, nbytes, False)
            at, buffer, index = at + nbytes, buffer + nbytes, index + 1

    cdef tuple flat(self):
        """Gives the values as one buffer, and the result's buffer if the run is one array."""
        span = <Span>self.spans[0]
        if len(self.spans) == 1:
            return (window(span.source, span.nbytes, span.source_owner, False),
                    window(span.target, span.nbytes, span.target_owner, True))
        values = new_buffer(self.nbytes)
        self.piece(0, self.nbytes, READ_SOURCE).apply(exactly(values, self.nbytes))
        return values, None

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
        """Each piece goes round the ranks twice: to gather its terms, and then to be known."""
        cdef Py_ssize_t size = task.size, first = 0, step, stripe, start
        cdef Py_ssize_t piece = (self.nbytes // size + 64) & -64
        piece = min(piece, task.group.piece_bytes or 192 << 10)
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
                        take = ADD_TO_SOURCE if step < size else WRITE_TARGET
                        task.read_note(self.piece(start, start + piece, take), receive)
                    if step < 2 * size - 2:
                        self.piece(start, start + piece, READ_TARGET if step else READ_SOURCE)
                        sends.append(task.send_note(self, task.rank + 1))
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
            self.piece(0, self.nbytes, ADD_TO_TARGET if has_sum else ADD_TO_SOURCE)
            task.read_note(self, receive)
            has_sum = True
        if place:
            self.piece(0, self.nbytes, READ_TARGET if has_sum else READ_SOURCE)
            yield [task.send_note(self, task.rank - reach)]
        if root is None:
            if place:
                receive = task.receive_note(task.rank - reach)
                yield [receive]
                task.read_note(self.piece(0, self.nbytes, WRITE_TARGET), receive)
            self.piece(0, self.nbytes, READ_TARGET)
            yield [task.send_note(self, task.rank + step) for step in reversed(children)]


cdef Py_ssize_t padded_bytes(list runs) except -1:
    cdef Run run
    cdef Py_ssize_t nbytes = 0
    for run in runs:
        nbytes += run.nbytes + 15 & -16
    return nbytes


cdef int write_riders(list runs, char* into) except -1:
    """Writes the runs' values, each padded to 16 bytes."""
    cdef Run run
    for run in runs:
        run.piece(0, run.nbytes, READ_SOURCE).apply(into)
        if run.nbytes & 15:
            memset(into + run.nbytes, 0, -run.nbytes & 15)
        into += run.nbytes + 15 & -16


cdef int add_riders(Agreement agreement) except -1:
    """Reduces every rank's riders into the runs' targets. It works in rank 0's note."""
    cdef Run run
    cdef Py_ssize_t at = 0, nbytes
    total = agreement.find_note(0, &nbytes)
    for run in agreement.riders:
        for rank in range(agreement.task.size):
            note = agreement.find_note(rank, &nbytes)
            if note == NULL or nbytes < agreement.riding_bytes:
                raise ProtocolError("a rank's part of a reduction has the wrong length")
            if rank:
                run.arithmetic.apply(total + at, total + at, note + at, run.nbytes, False)
        run.piece(0, run.nbytes, WRITE_TARGET).apply(total + at)
        at += run.nbytes + 15 & -16


cdef class Plan:
    """What the kernel needs of a `commlib.collectives.plans.Plan`."""
    cdef public bytes header  # None unless the kernel may carry the plan out by itself
    cdef public str op
    cdef public object signature
    cdef public bytes digest
    cdef public list runs  # each is (the places of its arrays, its Arithmetic)
    cdef public list divisions
    cdef public bint rides


@cython.final
cdef class PlainReduction(Steps):
    """An all_reduce of a plain tree. It sends what `collectives.Reduce` would, by the same plan.

    One that has finished serves the next call, and keeps its runs if that has the same plan.
    """
    cdef Plan plan
    cdef Agreement agreement
    cdef object result
    cdef list spans, runs, tensors
    cdef bint agrees, is_native  # the latter if the backend's own collectives do the work

    def __cinit__(self):
        self.spans, self.agreement = [], Agreement.__new__(Agreement)

    cdef bint prepare(self, Group group, obj, op, out, bint has_natives) except -1:
        cdef char[512] room
        cdef Span span
        encoder = new_encoder(room, sizeof(room), group.engine.limit)
        encoder.is_header, encoder.spans = True, self.spans
        encoder.tree(obj, 0)
        plan = find_plan(group, encoder, op)
        if plan is None or not (plan.rides or group.piece_bytes or has_natives):
            return False
        if plan is not self.plan:
            del self.spans[encoder.arrays:]
            self.lay_out(plan)
        decoder = header_decoder(plan.header)
        decoder.spans = self.spans
        self.result = decoder.tree(ABSENT if out is None else out, 0)
        for span in self.spans:
            if span.nbytes and (<size_t>span.source | <size_t>span.target) & span.alignment - 1:
                return False
            if out is not None and span.source != span.target:
                if type(out) not in (dict, list, tuple):
                    decoder.note_extent(span.target, span.nbytes)
                decoder.note_extent(span.source, span.nbytes)
        decoder.finish()
        self.tensors, self.is_native = decoder.tensors, has_natives and not plan.rides
        return True

    cdef int lay_out(self, Plan plan) except -1:
        cdef Run run
        cdef Span span
        self.plan, self.runs = plan, []
        for members, arithmetic in plan.runs:
            run = Run.__new__(Run)
            run.spans, run.arithmetic = [self.spans[index] for index in <list>members], arithmetic
            for span in run.spans:
                span.start, span.alignment = run.nbytes, min(run.arithmetic.itemsize, 8)
                run.nbytes += span.nbytes
            self.runs.append(run)

    cdef list resume(self, Task task):
        if self.generator is not None:
            return Steps.resume(self, task)
        plan, agreement = self.plan, self.agreement
        if task.waiting is not None:
            for operation in task.waiting:
                Task.result_of(task, <Operation>operation)
        elif self.agrees:
            riders = self.runs if plan.rides else None
            agreement.set_up(task, plan.signature, plan.digest, riders, None)
        if self.agrees and (waiting := agreement.next_round()) is not None:
            return waiting
        if plan.rides and agreement.digest:
            return None
        self.generator, task.waiting = self.after(task), None
        return Steps.resume(self, task)

    def after(self, Task task):
        cdef Run run
        if self.agrees and not self.agreement.digest:
            yield from self.plan.signature.explain(task)
        if not self.is_native:
            for run in self.runs:
                yield from run.reduce(task, None)
            return
        results = yield from self.plan.reduce_natively(task, [run.flat() for run in self.runs])
        for run, values in zip(self.runs, results):
            if len(run.spans) > 1:
                run.piece(0, run.nbytes, WRITE_TARGET).apply(exactly(values, run.nbytes))

    cdef object finish(self, bint is_waiter):
        global spare_reduction
        cdef Arithmetic divide
        cdef Span span
        for at in range(0 if self.is_native else len(self.plan.divisions)):
            divide, divisor = self.plan.divisions[at]
            for span in (<Run>self.runs[at]).spans:
                divide.apply(
                    span.target, span.target, cnp.PyArray_BYTES(divisor), span.nbytes, True)
        note_changes(self.tensors)
        result = self.result
        self.result = self.tensors = self.agreement.task = None
        for span in self.spans:
            span.source_owner = span.target_owner = None
        spare_reduction = self
        return result


cdef PlainReduction spare_reduction = None


cdef Plan find_plan(Group group, Encoder header, op):
    for each in group.plans.values():  # which are few
        plan = <Plan>each
        if plan.header is not None and len(plan.header) == header.size:
            if memcmp(<char*>plan.header, header.start, header.size) == 0:
                if plan.op is op or (type(op) is str and plan.op == op):
                    return plan


cpdef PlainReduction plain_reduction(Group group, obj, op, out, check, bint has_natives):
    """Prepares an all_reduce, if `obj` and `out` are plain and the group has a plan for them.

    `has_natives` says that the group's host collectives are open, and that the task can call them.
    """
    global spare_reduction
    cdef PlainReduction reduction = spare_reduction
    spare_reduction = None
    if reduction is None:
        reduction = PlainReduction.__new__(PlainReduction)
    try:
        if not reduction.prepare(group, obj, op, out, has_natives):
            return None
    except Exception as error:
        leave_to_python(error)
        return None
    reduction.agrees = reduction.plan.rides or check
    return reduction


cdef object call_all_reduce(Call call, _, tuple arguments):
    """Reduces a plain tree that has a plan, over messages. Any other goes to `otherwise`."""
    view, otherwise, obj, op, out, check, name, timeout = arguments
    group = <Group>view
    group.check_usable()
    cdef bint is_valid = name is None or type(name) is str
    is_valid &= timeout is None or is_seconds(timeout)
    reduction = plain_reduction(group, obj, op, out, check, False) if is_valid else None
    if reduction is None:
        return otherwise(group, obj, op, out, check, name, timeout)
    cdef Task task = Task.__new__(Task)
    task.begin(group, "all_reduce", reduction, True, name)
    return Task.run(task, group.seconds_for(timeout))


ALL_REDUCE = guard(<Body>call_all_reduce)
