# A collective's *task*, and the *agreement* that opens each one.
#
# Each of a task's steps gives the operations that the next one waits for. So any thread can advance
# a task. A group's tasks run one after another.

cdef Py_ssize_t OPEN_ENDED = <Py_ssize_t>1 << 62  # see `commlib.peers.gpu_order`


cdef class Steps:
    """Carries out a collective of Python's. Its generator is sent the results of what it yields."""
    cdef object collective, generator

    cdef list resume(self, Task task):
        """Takes one step. Gives the operations to wait for, or None after the last step."""
        cdef PyObject* yielded
        results = None if task.waiting is None else [task.result_of(each) for each in task.waiting]
        goes_on = PyIter_Send(self.generator, results, &yielded)
        waiting = <object>yielded
        Py_DECREF(waiting)
        return waiting if goes_on else None

    cdef object finish(self, bint is_waiter):
        return self.collective.finish(is_waiter)


cdef class Task(Operation):
    cdef readonly object label  # the user's name for the call, which the ranks share
    cdef readonly int rank, size
    cdef readonly Py_ssize_t number, horizon
    cdef readonly list waiting
    cdef readonly list started  # its operations, where a failure may leave the engine working
    cdef public object abandoned  # an error to end with, once all of those have ended
    cdef Steps steps
    cdef object modes
    cdef Py_ssize_t unfinished  # the first in `waiting` that may still be

    def __init__(self, Group group not None, name, collective, bint blocking, label):
        self.begin(group, name, collective, blocking, label)

    cdef int begin(self, Group group, name, collective, bint blocking, label) except -1:
        self.group, self.name, self.blocking, self.label = group, name, blocking, label
        self.rank, self.size, self.number = group.rank, group.size, group.collectives_started
        self.tag, self.horizon = <uint64_t>MAX_TAG + 1 + self.number % MAX_TAG, OPEN_ENDED
        if isinstance(collective, Steps):
            self.steps = <Steps>collective
        else:
            self.steps = Steps.__new__(Steps)
            self.steps.collective, self.steps.generator = collective, collective.exchange(self)
        self.modes = None if blocking else current_modes()
        self.started = [] if group.engine.isolates else None
        # The peers cannot tell whether an interrupted call will be made again, or skipped.
        call = running_call()
        note_call(call, self)
        call.is_critical = True
        move(&self.state, TRANSFERRING)
        if group.trace is not None:
            group.begin_trace(self)
        group.collectives_started += 1
        group.tasks.append(self)

    cpdef Operation noted(self, Operation operation):
        if self.started is not None:
            if len(self.started) % 64 == 63:
                self.started = [each for each in self.started if not each.finished]
            self.started.append(operation)
        return operation

    def peer_at(self, int rank):
        return self.peer_round(rank)

    cdef Peer peer_round(self, int rank):
        self.group.check_usable()
        if not 0 <= rank < self.size:
            rank = (rank % self.size + self.size) % self.size
        return self.group.peer_at(rank)

    cdef Send send_note(self, Content content, int dst):
        cdef Send send = Send.__new__(Send)
        send.group, send.name, send.tag = self.group, self.name, self.tag
        send.peer = self.peer_round(dst)
        send.write(content, False, VAST)
        Task.noted(self, send)
        return send

    cdef Receive receive_note(self, int src):
        cdef Receive receive = Receive.__new__(Receive)
        receive.group, receive.name, receive.tag = self.group, self.name, self.tag
        receive.peer, receive.blocking, receive.takes_note = self.peer_round(src), True, True
        receive.post()
        Task.noted(self, receive)
        return receive

    cdef int read_note(self, Content content, Receive receive) except -1:
        """Reads a note where it has arrived, which may be in its route."""
        engine, message = self.group.engine, receive.message
        enter(engine)
        try:
            if not message.is_note:
                raise ProtocolError("a rank sent arrays where a collective's own bytes were due")
            content.read(new_decoder(message.data, HEAD, message.length))
            receive.message = None
        finally:
            leave(engine)

    cdef Operation awaited(self):
        if self.waiting is not None and self.unfinished < len(self.waiting):
            return <Operation>self.waiting[self.unfinished]
        return self

    cpdef bint advance(self, bint may_block) except -1:
        """Resumes the steps as far as they can go."""
        group = self.group
        if self.finished or self.worker:
            return self.finished
        self.worker = this_thread()
        try:
            while not self.finished and group.tasks[0] is self and self.can_resume():
                try:
                    self.resume()
                except BaseException as error:
                    group.fail_task(self, error)
        finally:
            self.worker = 0
        return self.finished

    cdef bint can_resume(self) except -1:
        cdef Operation operation
        engine = self.group.engine
        if self.abandoned is not None:
            return engine.failure is None and all([each.finished for each in self.started])
        while self.waiting is not None and self.unfinished < len(self.waiting):
            operation = <Operation>self.waiting[self.unfinished]
            if not operation.advance(True):
                return engine.failure is None and self.obstacle() is not None
            if operation.error is not None:
                break
            self.unfinished += 1
        return engine.failure is None

    cdef inline object obstacle(self):
        """Gives the error if a member has left or given up, even one that is not awaited."""
        engine = self.group.engine
        if engine.gone or engine.notices or engine.broken:
            return self.group.obstacle(self)

    cpdef result_of(self, Operation operation):
        if not operation.finished and (error := self.obstacle()) is not None:
            raise error
        Operation.check_outcome(operation)
        return operation.deliver(False)

    cdef int resume(self) except -1:
        if self.abandoned is not None:
            return self.conclude(self.abandoned, False)
        if self.waiting is None and self.group.engine.broken:
            if (error := self.obstacle()) is not None:
                raise error
        self.waiting, self.unfinished = self.steps.resume(self), 0
        if self.waiting is None:
            Task.conclude(self, None, True)

    cpdef int conclude(self, error, bint is_in_step) except -1:
        """Ends the task. If the ranks are not in step, it is not counted, so that none waits."""
        drop_first(self.group.tasks)
        self.group.collectives_finished += is_in_step
        self.waiting = self.steps.generator = None
        change(self.group.engine, <Change>end_operation, self, error)

    cpdef deliver(self, bint is_waiter):
        if self.steps is None:  # an interrupt has cut the first delivery short
            return self.group.check()
        steps, self.steps = self.steps, None  # which may then serve another task
        if self.modes is None:
            return steps.finish(is_waiter)
        try:
            return self.group.within(self.modes, finish_steps, steps, is_waiter)
        except BaseException as error:
            if is_interrupt(error):  # finishing cannot be done twice
                self.group.engine.break_off(self.name, error)
                raise
            self.error = error  # for `wait`; no other rank depends on this one any more

    cpdef run(self, double seconds):
        """Blocks until the collective is over. A timeout leaves the ranks out of step for good."""
        if not wait(self.group.engine, self, seconds):
            self.group.time_out(self, seconds)
        try:
            Operation.check_outcome(self)
            return Task.deliver(self, False)
        except Exception as error:
            if not is_interrupt(error):
                running_call().in_step = error
            raise


def finish_steps(Steps steps not None, bint is_waiter):
    return steps.finish(is_waiter)


@cython.final
cdef class Agreement(Content):
    """The round that opens every collective: do all ranks mean the same thing?

    It is a dissemination barrier, so each rank sends ceil(log2 P) messages whichever collective it
    is in. Ranks can attach a note, which reaches everyone, and letters, which each reach one rank.
    A note starts with the values of any *riders*: runs that every rank then adds up.
    """
    cdef Task task
    cdef object signature
    cdef bytes digest  # empty once any two ranks are known to differ
    cdef list riders
    cdef Py_ssize_t riding_bytes
    cdef Encoder notes  # each rank's offset and length, and then the notes, on 16-byte boundaries
    cdef Receive receive  # of the present round
    cdef list mail  # (source, destination, bytes)
    cdef Py_ssize_t distance, horizon

    def __cinit__(self):
        self.notes = new_encoder(NULL, 0, VAST)

    def __init__(self, Task task not None, signature, note, letters, list riders=None):
        """With no signature, nothing is compared."""
        digest = b"" if signature is None else signature.digest
        self.set_up(task, signature, digest, riders, None if note is None else bytes(note))
        if letters:
            self.mail = [(task.rank, dst, bytes(letter)) for dst, letter in letters.items()]

    cdef int set_up(self, Task task, signature, bytes digest, list riders, bytes note) except -1:
        engine = task.group.engine
        self.task, self.signature, self.digest, self.distance = task, signature, digest, 1
        if signature is not None and task.label is not None:
            self.digest += b"=" + task.label.encode("utf-8", "surrogatepass")
        self.horizon = engine.gpu_order.horizon() if engine.gpu_in_use else 0
        self.riders, self.notes.size = riders, 0
        self.riding_bytes = 0 if riders is None else padded_bytes(riders)
        if self.riding_bytes or note is not None:
            length = 0 if note is None else len(note)
            own = self.add_note(task.rank, self.riding_bytes + length)
            if self.riding_bytes:
                write_riders(riders, own)
            if length:
                copy(own + self.riding_bytes, note, length)

    cdef int write(self, Encoder encoder) except -1:
        cdef Py_ssize_t rank = self.task.rank, size = self.task.size, src, dst, nbytes
        cdef bytes text
        encoder.text(BYTES, len(self.digest), self.digest)
        encoder.number(self.horizon)
        # This rank has heard from the `distance` ranks behind it. The peer has the farthest few.
        for behind in range(min(self.distance, size - self.distance)):
            src = rank - behind + size * (behind > rank)
            note = self.find_note(src, &nbytes)
            if note != NULL:
                encoder.number(2 * src)
                encoder.text(BYTES, nbytes, note)
        mail, self.mail = self.mail, None
        for at in range(0 if mail is None else len(mail)):
            src, dst, text = mail[at]
            # A letter moves in the rounds whose distances add up to its way.
            if (dst - rank + size) % size & self.distance:
                encoder.number(2 * (src * size + dst) + 1)
                encoder.text(BYTES, len(text), text)
            else:
                self.keep_letter(src, dst, text)
        encoder.array_bytes = encoder.size - HEAD

    cdef char* add_note(self, Py_ssize_t src, Py_ssize_t nbytes) except NULL:
        """Gives the place for a rank's note. The other notes may move."""
        if not self.notes.size:
            memset(self.notes.take(16 * self.task.size), 0, 16 * self.task.size)
        note = self.notes.take(nbytes + 15 & -16)
        entry = <Py_ssize_t*>self.notes.start + 2 * src
        entry[0], entry[1] = note - self.notes.start, nbytes
        return note

    cdef inline char* find_note(self, Py_ssize_t src, Py_ssize_t* nbytes) noexcept:
        """Gives a rank's note, or NULL."""
        if not self.notes.size:
            return NULL
        entry = <Py_ssize_t*>self.notes.start + 2 * src
        nbytes[0] = entry[1]
        return self.notes.start + entry[0] if entry[0] else NULL

    cdef int keep_letter(self, Py_ssize_t src, Py_ssize_t dst, bytes text) except -1:
        if self.mail is None:
            self.mail = []
        self.mail.append((src, dst, text))

    cdef int read(self, Decoder decoder) except -1:
        cdef Py_ssize_t size = self.task.size
        decoder.byte()
        length = decoder.number()
        digest = decoder.take(length)
        if length != len(self.digest) or memcmp(digest, <char*>self.digest, length):
            self.digest = b""
        self.horizon = max(self.horizon, decoder.number())
        while decoder.at < decoder.end:
            number = decoder.number()
            if decoder.byte() != BYTES or number >> 1 >= (size * size if number & 1 else size):
                raise ProtocolError("a collective's message cannot be read")
            if number & 1:
                self.keep_letter(number // 2 // size, number // 2 % size, decoder.scalar(BYTES))
            else:
                length = decoder.number()
                note = decoder.take(length)
                copy(self.add_note(number >> 1, length), note, length)

    cdef list next_round(self):
        """Ends one round and starts the next. Gives what to wait for, or None after the last."""
        task = self.task
        if self.receive is not None:
            task.read_note(self, self.receive)
            self.receive, self.distance = None, 2 * self.distance
        if self.distance >= task.size:
            task.horizon = self.horizon
            if self.riding_bytes and self.digest:
                add_riders(self)
            return None
        send = task.send_note(self, task.rank + self.distance)
        self.receive = task.receive_note(task.rank - self.distance)
        return [self.receive, send]

    def rounds(self):
        """Gives everyone's notes. If signatures differ, all raise, and show who passed what."""
        cdef Py_ssize_t nbytes
        while (waiting := self.next_round()) is not None:
            yield waiting
        if self.signature is not None and not self.digest:
            yield from self.signature.explain(self.task)
        notes = {}
        for rank in range(self.task.size):
            note = self.find_note(rank, &nbytes)
            if note != NULL:
                notes[rank] = note[self.riding_bytes:nbytes]
        return notes

    def letters(self):
        """Gives the letters to this rank, by their senders."""
        return {src: letter for src, _, letter in self.mail or ()}
