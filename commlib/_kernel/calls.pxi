# A public call, from its arguments to its result. A blocking call is an operation and a wait.

cpdef Call current_call():
    """Gives the public call that this thread is in, or None."""
    return None if this_threads_call == NULL else <Call>this_threads_call


cdef inline Call running_call():
    assert this_threads_call != NULL, "commlib has a bug: this must run inside the guard"
    return <Call>this_threads_call


@cython.final
@cython.no_gc
cdef class Call:
    """Remembers what a public call has started, so that any exception can undo it."""
    cdef public Engine engine
    cdef public Operation send, receive
    cdef public bint is_critical  # whether the engine must fail if the call is cut short now
    cdef public object in_step  # unless by this error, which the peers expect
    cdef public object what
    cdef public list afterwards  # closes that a signal handler has asked for

    cdef int unwind(self, error) except -1:
        global this_threads_call
        try:
            this_threads_call = <void*>self
            if self.engine is not None:
                self.engine.undo(self, error)
        finally:
            self.leave()

    cdef inline int leave(self) except -1:
        global this_threads_call
        this_threads_call = NULL
        if self.afterwards is not None:
            self.do_afterwards()

    cdef int do_afterwards(self) except -1:
        while self.afterwards:
            self.afterwards[0]()
            del self.afterwards[0]


ctypedef object (*Body)(Call, object, object)
cdef Call blank_call = None


cdef object run_guarded(Body body, first, second):
    """Runs a public call, which any exception undoes."""
    global this_threads_call, blank_call
    if this_threads_call != NULL:
        raise UsageError(
            "commlib was called from a signal handler, or a finalizer, that interrupted "
            "another commlib call. Only close and abort are allowed there. Set a flag, and "
            "act on it later"
        )
    cdef Call call = blank_call if blank_call is not None else Call.__new__(Call)
    blank_call = None
    this_threads_call = <void*>call
    try:
        result = body(call, first, second)
        PyErr_CheckSignals()
        call.leave()
    except BaseException as error:
        try:
            call.unwind(error)
        except BaseException as interrupt:
            call.unwind(interrupt)
            raise
        raise
    call.engine = call.send = call.receive = call.what = call.in_step = call.afterwards = None
    call.is_critical, blank_call = False, call
    return result


@cython.final
cdef class Guarded:
    """Runs a function as a public call: `Guarded(function)[first, second]`.

    It takes its arguments as a subscript, because Python runs signal handlers just after a call
    into C, but not after a subscript. A handler's exception there would lose the result.
    """
    cdef Body body
    cdef object function

    def __init__(self, function):
        self.body, self.function = <Body>call_function, function

    def __getitem__(self, tuple arguments not None):
        return run_guarded(self.body, self.function, arguments)


cdef object call_function(Call call, function, tuple arguments):
    return function(*arguments)


cdef class Handle:
    """The base of `commlib.Request`, so that the kernel can make one with no call to Python."""
    cdef public Operation _operation


cdef class Operation:
    """A send, a receive, or anything else that a caller waits for."""
    cdef readonly Group group
    cdef public Peer peer  # None for a receive from any rank, until it is matched
    cdef readonly uint64_t tag
    cdef readonly object name  # the public call's
    cdef readonly State state
    cdef readonly bint finished, blocking, collected
    cdef public object error, result, layout
    cdef public object handle  # a weak reference to the user's request
    cdef public bint fills_out, on_gpu, outlasts_failure
    cdef public bint is_slow  # whether its work may import a package or run the user's code
    cdef bint is_settled  # all that a wait has left to do is to give the result
    cdef list observers
    cdef int waiters  # the threads that will do its work as soon as it is due
    cdef long worker  # the thread that is doing its work outside the lock

    def __init__(
        self, Group group not None, name, Peer peer=None, uint64_t tag=0, bint blocking=True
    ):
        self.group, self.name, self.peer, self.tag, self.blocking = group, name, peer, tag, blocking

    cpdef bint advance(self, bint may_block) except -1:
        """Does the work that is due, unless it is slow and `may_block` is false. True once over."""
        return self.finished

    cpdef deliver(self, bint is_waiter):
        """Gives the result, once the operation is done. A waiter's GPU streams wait for it."""
        return self.result

    cpdef int release(self) except -1:
        """Drops the memory that the result does not need."""

    cdef Operation awaited(self):
        """Gives the operation whose peer a waiter should poll most."""
        return self

    def __str__(self):
        return self.group.title_of(self)

    def observe(self, observer):
        """Has the engine call `observer(self)` under its lock as this ends, perhaps twice."""
        self.observers = [*(self.observers or ()), observer]

    def end(self, error=None):
        """Ends an operation that Python carries out, or fails a send or a posted receive."""
        change(self.group.engine, <Change>end_operation, self, error)

    def withdraw(self, error):
        """Cancels the operation if nothing has been sent or consumed. False if it is too late."""
        return change(self.group.engine, <Change>withdraw, self, error) == 1

    def drive(self, double seconds):
        """Drives the engine until the operation is over. False if the time runs out first."""
        call = running_call()
        call.engine = call.engine or self.group.engine
        return self.finished or wait(self.group.engine, self, seconds)

    cpdef int check_outcome(self) except -1:
        """Raises unless the operation is done, and its data is good."""
        if self.error is not None:
            raise self.error
        if self.state != DONE:
            self.group.check_failure()
        elif self.on_gpu and not self.collected:  # host data is good whatever has failed since
            self.group.engine.check_gpu(self.group)

    cpdef complete(self, double seconds):
        """Waits as a blocking call does, and gives the result."""
        if not self.finished and not wait(self.group.engine, self, seconds):
            self.group.time_out(self, seconds)
        Operation.check_outcome(self)
        return self.deliver(False)

    def wait(self, timeout):
        return self.wait_in(running_call(), timeout)

    @cython.final
    cdef object wait_in(self, Call call, timeout):
        """Waits as a request does, and gives the same result every time."""
        seconds = self.group.seconds_for(timeout)
        note_call(call, self)
        if not self.finished and not wait(self.group.engine, self, seconds):
            raise self.group.still_pending(self, seconds)
        Operation.collect(self)
        if self.error is not None:  # delivering it has failed
            raise self.error
        return self.result

    cpdef int collect(self) except -1:
        """Delivers the result of an operation that is over, or raises its error."""
        Operation.check_outcome(self)
        self.deliver_once(True)
        self.release()
        self.is_settled = True

    cdef int deliver_once(self, bint is_waiter) except -1:
        if not self.collected:
            was_claimed = self.claim()
            try:
                if not self.collected and self.state == DONE:
                    self.result = self.deliver(is_waiter)
                    self.collected = True
            finally:
                self.worker *= was_claimed
        if self.fills_out:
            undefer(self.group.engine, self)

    cdef bint claim(self) except -1:
        """Waits until no other thread works on the operation. True if this one did already."""
        thread = this_thread()
        if self.worker == thread:
            return True
        while self.worker:
            pause(self.group.engine, self.group.engine.progress, 0.004, 0.0001, False)
            PyErr_CheckSignals()
        self.worker = thread
        return False

    def alone(self, function, *arguments):
        """Calls a function while no other thread works on the operation."""
        was_claimed = self.claim()
        try:
            return function(*arguments)
        finally:
            self.worker *= was_claimed

    cdef int fill_unasked(self) except -1:
        """Fills `out` for a request that nobody waits for. After an error, `wait` tries again."""
        # On a GPU, filling makes a stream wait. That is for the request's owner to time.
        is_owned = self.handle is None or self.handle() is not None
        if self.worker or (self.on_gpu and is_owned and not self.group.engine.filling):
            return 0
        try:
            self.deliver_once(False)
        except Exception as error:
            leave_to_python(error)
            self.group.engine.deferred.pop(self, None)

    cpdef detach(self):
        """Leaves the operation to whichever thread drives the engine, and gives its request."""
        engine, kind = self.group.engine, self.group.request_class
        request = <Handle>new_instance(<PyTypeObject*>kind, ())
        request._operation = self
        if self.fills_out:
            self.handle = PyWeakref_NewRef(request, None)
        if self.state == TRANSFERRING:
            poll(engine, self, False)  # a transport wakes nobody for a transfer not asked about
        if self.state != POSTED and (self.state != DONE or self.fills_out):
            Engine.wake(engine)
        return request


cdef inline void note_call(Call call, Operation operation) noexcept:
    call.engine, call.what = operation.group.engine, operation.name


cdef int end_operation(Engine engine, Operation operation, error) except -1:
    if operation.state == POSTED:
        return decline(engine, operation, FAILED, error)
    if operation.state == NEW:
        move(&operation.state, TRANSFERRING)
    if not operation.finished:
        finish(operation, DONE if error is None else FAILED, error)


cdef class Content:
    """What a send writes after its frame's head, if that is not a plain tree."""

    cdef int write(self, Encoder encoder) except -1:
        pass

    cdef int read(self, Decoder decoder) except -1:
        pass


cdef class Packed(Content):
    """A message that `commlib.trees` has taken apart."""
    cdef public object layout, gpu_sizes
    cdef public list scalars
    cdef public object staging  # its arrays' host bytes may be read once these events are done

    cdef int write(self, Encoder encoder) except -1:
        encoder.is_outline, encoder.limit = True, VAST
        encoder.outline(self.layout.tree, self.layout.leaves, self.scalars, self.layout.direct)

    def frame(self):
        """Gives the frame, and the host payloads that follow it."""
        encoder = new_encoder(NULL, 0, VAST)
        write_message(encoder, self, False, 0, 0)
        return encoder.spare, [memoryview(each) for each in encoder.payloads or ()]


cdef inline int write_message(
    Encoder encoder, content, bint is_tree, uint64_t group, uint64_t tag
) except -1:
    """Writes a frame, but for its length. If it has outgrown its buffer, it is in `spare`."""
    cdef bint is_packed = not is_tree and isinstance(content, Packed)
    kind = MESSAGE if is_tree or is_packed else NOTE
    (<Head*>encoder.take(HEAD))[0] = Head(0, kind, 0, 0, 0, group, tag)
    if is_tree:
        encoder.tree(content, 0)
        if encoder.payloads is not None and encoder.array_bytes > encoder.limit - encoder.size:
            raise NotPlain  # Python judges the limit exactly
    else:
        (<Content>content).write(encoder)
    if encoder.payloads is not None or is_packed:
        write_payloads(encoder, (<Packed>content).gpu_sizes if is_packed else ())
    if is_tree and encoder.size > encoder.limit:
        raise NotPlain
    if encoder.spare is not None:
        (<Head*>encoder.start).length = encoder.size
        encoder.written()


@cython.final
cdef class Send(Operation):
    cdef public object slot  # its GPU payloads
    cdef public bint is_paced
    cdef list payloads  # those on the host
    cdef readonly uint64_t serial
    cdef readonly bint on_host, on_link  # whether each of those parts is still in flight
    cdef Packed staged
    cdef bytearray frame  # while it is queued
    cdef Route route
    cdef list transfers
    cdef Py_ssize_t nbytes, index, offset
    cdef int lane
    cdef bint is_moving

    def host_payloads(self):
        return [memoryview(each) for each in self.payloads or ()]

    def start(self, obj):
        self.start_in(running_call(), obj)

    cdef int start_in(self, Call call, obj) except -1:
        """Starts a public call's send, and raises if it has failed already."""
        note_call(call, self)
        call.send = self
        self.submit(obj, self.group.engine.limit)
        if self.error is not None:
            raise self.error
        if not self.finished:
            self.group.check_failure()

    cpdef int submit(self, obj, Py_ssize_t limit) except -1:
        self.group.engine.calls += 1
        if not isinstance(obj, Content):
            try:
                if self.group.trace is None:
                    return self.write(obj, True, limit)
            except NotPlain:
                pass
            obj = self.group.pack(self, obj, limit)
        if isinstance(obj, Packed) and (<Packed>obj).staging:
            self.staged = obj
            change(self.group.engine, <Change>submit, self, None)
        else:
            self.write(obj, False, VAST)

    cdef int write(self, content, bint is_tree, Py_ssize_t limit) except -1:
        """Writes the frame straight into its route, if the send can start now."""
        cdef Py_ssize_t room = 0
        cdef char* frame = NULL
        engine, peer = self.group.engine, self.peer
        enter(engine)
        try:
            flow = peer.flow_of(self.tag)
            may_start = flow.backlog.first is None and flow.credit > 0
            if may_start and peer.state == OPEN and not peer.unsent:
                frame = peer.going.reserve(&room)
            encoder = new_encoder(frame, room, limit)
            encoder.route = peer.going
            self.encode(encoder, content, is_tree)
            change(engine, <Change>submit, self, encoder)
        finally:
            leave(engine)

    cdef inline int encode(self, Encoder encoder, content, bint is_tree) except -1:
        write_message(encoder, content, is_tree, self.group.id, self.tag)
        self.frame, self.payloads = encoder.spare, encoder.payloads
        self.nbytes = encoder.array_bytes
        if self.is_paced:
            (<Head*>encoder.start).flags |= PACED

    cpdef bint advance(self, bint may_block) except -1:
        staged = self.staged
        if staged is None or self.state != QUEUED:
            return self.finished
        if all([each.done() for each in staged.staging]):
            change(self.group.engine, <Change>send_staged, self, None)
        return self.finished

    cpdef deliver(self, bint is_waiter):
        if self.slot is not None and not self.blocking:
            self.group.engine.gpu.finish_send(self.slot, self.group.choice if is_waiter else None)

    cpdef int release(self) except -1:
        if not (self.on_host or self.on_link):
            self.payloads = self.slot = self.layout = self.staged = None


cdef Send blank_send = None


cdef int send_staged(Engine engine, Send send, _) except -1:
    """Lets a queued send go, whose arrays have now come from the GPU."""
    if send.staged is not None and send.state == QUEUED:
        send.encode(new_encoder(NULL, 0, VAST), send.staged, False)
        send.staged = None
        engine.deferred.pop(send, None)
        advance_flow(engine, send.peer, send.peer.flow_of(send.tag))


@cython.final
cdef class Receive(Operation):
    """With no peer, it takes a message from any member, and gives (src, message)."""
    cdef public object out, framework, device, streams, modes, avoid
    cdef public bint needs_python  # whether `commlib.trees` must check and deliver the message
    cdef public object destination, scalars  # its findings
    cdef public bint wrote_out
    cdef readonly Message message
    cdef readonly bint from_any
    cdef bint takes_note
    cdef object value, room
    cdef list buffers
    cdef Py_ssize_t nbytes
    cdef uint64_t order

    def start(self):
        self.start_in(running_call())

    cdef int start_in(self, Call call) except -1:
        """Starts a public call's receive."""
        note_call(call, self)
        call.receive = self
        if self.group.trace is not None:
            self.needs_python = True
            self.group.begin_trace(self)
        self.post()
        if self.state == POSTED:
            self.prepare()

    cpdef int post(self) except -1:
        self.from_any = self.peer is None
        self.group.engine.calls += 1
        change(self.group.engine, <Change>post, self, None)

    cdef inline Forecast forecast(self):
        return (self.group.engine.anyone if self.from_any else self.peer).forecast

    cdef inline int prepare(self) except -1:
        """Makes the objects that are likely to be needed next, while no message has come."""
        global blank_send
        if blank_send is None:
            blank_send = Send.__new__(Send)
        if self.out is None and not self.needs_python:
            enter(self.group.engine)
            try:
                self.forecast().prepare(self.order)
            finally:
                leave(self.group.engine)

    cpdef bint advance(self, bint may_block) except -1:
        if self.state != MATCHED:
            return self.finished
        engine, message = self.group.engine, self.message
        if engine.failure is not None and (message.parts or engine.is_torn):
            return False  # but a whole message that came before the failure is still good
        enter(engine)
        try:
            if self.state == MATCHED and self.message is message and self.check(message):
                change(engine, <Change>accept, self, message)
                return self.finished
            message.keep()
        finally:
            leave(engine)
        if self.state == MATCHED and self.message is message:
            self.group.examine(self, message, may_block)
        return self.finished

    cdef bint check(self, Message message) except -1:
        """True if the kernel can deliver the message by itself. It leaves `out` unchanged."""
        if self.takes_note:
            self.nbytes = message.length - HEAD
            return True
        if self.needs_python or message.gpu_count:
            return False
        try:
            decoder = message.decoder()
            decoder.is_dry, decoder.modes = True, self.modes
            decoder.forecast, decoder.order = self.forecast(), self.order
            if message.serial:
                decoder.buffers = [] if message.buffers is None else message.buffers
                # A backend cannot give up one peer, which could then write to `out` much later.
                decoder.may_lend = message.route.is_shared or not self.group.engine.isolates
            self.value = decoder.tree(ABSENT if self.out is None else self.out, 0)
            decoder.finish()
        except Exception as error:
            leave_to_python(error)
            self.needs_python, self.value = True, None
            return False
        self.buffers, self.nbytes = decoder.buffers, decoder.array_bytes
        return True

    def accept(self, Message message not None, destination, scalars, list buffers, room):
        """Claims the message that Python has checked. Call it under the lock."""
        if self.state == MATCHED and self.message is message:
            self.destination, self.scalars = destination, scalars
            self.buffers, self.room = buffers, room
            self.nbytes = destination.layout.nbytes
            change(self.group.engine, <Change>accept, self, message)

    def decline(self, Message message not None, error):
        """Ends the receive, with an error or as a probe. Its message waits for the next one."""
        change(self.group.engine, <Change>refuse_offer, self, (message, error))

    def put_back(self, error):
        """Undoes a receive whose result nobody has seen. No payload may be landing in `out`."""
        self.alone(self.group.engine.locked, put_back, self, error)

    cpdef deliver(self, bint is_waiter):
        if self.takes_note or self.message is None:
            return None
        if self.destination is not None:
            value = self.group.deliver(self, is_waiter)
        else:
            value = self.value if self.out is None else self.fill()
        return (Group.rank_of(self.group, self.peer.rank), value) if self.from_any else value

    cdef object fill(self):
        message, engine = self.message, self.group.engine
        cdef bint is_borrowed = message.frame is None
        self.wrote_out = True
        if is_borrowed:
            enter(engine)
        try:
            decoder = message.decoder()
            decoder.buffers = message.buffers
            value = decoder.tree(self.out, 0)
        except (NotPlain, KeyError, IndexError):
            decoder = None
        finally:
            if is_borrowed:
                leave(engine)
        if decoder is None:
            return self.group.refuse_late(self, UsageError("out was changed while it was in use"))
        note_changes(decoder.tensors)
        return value

    cpdef int release(self) except -1:
        self.message = self.value = self.destination = self.scalars = self.streams = self.out = None


cdef int refuse_offer(Engine engine, Receive receive, tuple verdict) except -1:
    if is_offered(engine, receive, verdict[0]):
        decline(engine, receive, DONE if verdict[1] is None else FAILED, verdict[1])


def put_back(Receive receive not None, error):
    engine, message = receive.group.engine, receive.message
    if engine.failure is None and message is not None and receive.state in (DONE, TRANSFERRING):
        if message.buffers is not None and memoryview in map(type, message.buffers):
            message.buffers = [
                cnp.PyArray_NewCopy(cnp.PyArray_FROM_O(each), cnp.NPY_CORDER)
                if type(each) is memoryview else each for each in message.buffers]
            receive.wrote_out = True
        change(engine, <Change>cancel_claim, receive, error)


cdef int cancel_claim(Engine engine, Receive receive, error) except -1:
    decline(engine, receive, CANCELLED, error)


cdef class Group:
    """A communicator's ranks, and the calls on them. `commlib.runtime.view` completes the class.

    Outside a group's own arguments and errors, a rank is its number in the whole communicator.
    """
    cdef readonly Engine engine
    cdef readonly uint64_t id  # 0 for the whole communicator
    cdef readonly tuple members
    cdef readonly int rank, size
    cdef public bint closed, has_chosen  # the latter once any thread has called `using`
    cdef public object trace
    cdef public Py_ssize_t messages_sent, messages_received, bytes_sent, bytes_received
    cdef public double wait_seconds
    cdef readonly list unreported  # lost peers that a receive from any rank has yet to raise
    cdef readonly list tasks  # collectives that have started
    cdef readonly Py_ssize_t collectives_started, collectives_finished
    cdef readonly dict plans
    cdef public Py_ssize_t piece_bytes  # of a reduction over messages; 0 if that is not its way
    cdef public type request_class
    cdef dict places
    cdef list contacts  # the peer of each rank that has been used
    cdef int strangers  # how many have not

    def __init__(self, Engine engine not None, uint64_t id, tuple members not None):
        self.engine, self.id, self.members, self.size = engine, id, members, len(members)
        self.places = {member: place for place, member in enumerate(members)} if id else None
        self.rank = self.rank_of(engine.rank)
        self.unreported, self.tasks, self.plans = [], [], {}
        self.contacts, self.strangers = [None] * self.size, self.size

    cpdef int rank_of(self, int member) except -1:
        return member if self.places is None else self.places[member]

    cdef inline int check_failure(self) except -1:
        if self.engine.failure is not None:
            self.engine.check(self)

    def check(self):
        """Raises unless the group can be used."""
        self.check_usable()

    cdef inline int check_usable(self) except -1:
        engine = self.engine
        if self.closed or engine.failure is not None or engine.gpu_in_use or not engine.threaded:
            self.check_closely()

    cdef int check_closely(self) except -1:
        if self.closed:
            raise self.why_closed()
        self.check_failure()
        if self.engine.gpu_in_use and self.engine.isolates:
            self.engine.gpu.check_delivered()
        self.engine.check_thread()

    def seconds(self, timeout):
        return self.seconds_for(timeout)

    cdef inline double seconds_for(self, timeout) except -1:
        if timeout is None:
            return self.engine.timeout
        return timeout if is_seconds(timeout) else self.checked_seconds(timeout)

    def peer(self, rank, name):
        """Checks the communicator and the rank, and makes contact."""
        return self.named_peer(rank, name)

    cdef inline Peer named_peer(self, rank, name):
        self.check_usable()
        place = small_number(rank)
        return self.peer_at(place if 0 <= place < self.size else self.checked_rank(rank, name))

    cdef inline Peer peer_at(self, Py_ssize_t rank):
        peer = <Peer>PySequence_Fast_ITEMS(self.contacts)[rank]
        return self.make_contact(rank) if peer is None else peer

    cdef Peer make_contact(self, Py_ssize_t rank):
        peer = self.engine.locked(self.engine.contact, self.members[rank])
        self.strangers -= self.contacts[rank] is None
        self.contacts[rank] = peer
        return peer

    cdef inline uint64_t user_tag(self, tag) except? 0:
        number = small_number(tag)
        return number if 0 <= number <= MAX_TAG else <uint64_t>self.checked_tag(tag)

    def new_send(self, name, dst, tag, bint blocking):
        return self.make_send(name, dst, tag, blocking)

    cdef inline Send make_send(self, name, dst, tag, bint blocking):
        global blank_send
        cdef Send send = blank_send if blank_send is not None else Send.__new__(Send)
        blank_send = None
        send.group, send.name, send.blocking = self, name, blocking
        send.peer, send.tag = self.named_peer(dst, "dst"), self.user_tag(tag)
        return send

    def new_receive(self, name, src, tag, out, framework, device, bint blocking):
        return self.make_receive(name, src, tag, out, framework, device, blocking)

    cdef Receive make_receive(self, name, src, tag, out, framework, device, bint blocking):
        cdef Receive receive = Receive.__new__(Receive)
        receive.group, receive.name, receive.blocking, receive.out = self, name, blocking, out
        if src is not ANYONE:
            receive.peer = self.named_peer(src, "src")
        else:  # only a peer in contact is noticed if it dies
            self.check_usable()
            for rank in range(self.size if self.strangers else 0):
                self.peer_at(rank)
        receive.tag = self.user_tag(tag)
        if framework is not None or device is not None:
            self.set_options(receive, framework, device)
        if not blocking:
            receive.fills_out = out is not None
            receive.modes = current_modes()
        if Group.may_use_gpu(self):
            self.note_streams(receive, name)
        return receive

    cpdef bint may_use_gpu(self) except -1:
        notice_frameworks()
        return self.has_chosen or has_gpu_framework


# The calls that must be fastest. Each takes its group first, unchecked.

cdef Guarded guard(Body body):
    cdef Guarded guarded = Guarded(None)
    guarded.body = body
    return guarded


cdef object call_send(Call call, _, tuple arguments):
    group, obj, dst, tag, timeout = arguments
    seconds = (<Group>group).seconds_for(timeout)
    send = (<Group>group).make_send("send", dst, tag, True)
    send.start_in(call, obj)
    if send.state != DONE:
        send.complete(seconds)


cdef object call_isend(Call call, _, tuple arguments):
    group, obj, dst, tag = arguments
    send = (<Group>group).make_send("isend", dst, tag, False)
    send.start_in(call, obj)
    send.is_settled = send.state == DONE and send.layout is None
    return Operation.detach(send)


cdef object call_recv(Call call, _, tuple arguments):
    group, name, src, tag, out, framework, device, timeout = arguments
    seconds = (<Group>group).seconds_for(timeout)
    receive = (<Group>group).make_receive(name, src, tag, out, framework, device, True)
    receive.start_in(call)
    return Operation.complete(receive, seconds)


cdef object call_irecv(Call call, _, tuple arguments):
    group, name, src, tag, out, framework, device = arguments
    receive = (<Group>group).make_receive(name, src, tag, out, framework, device, False)
    receive.start_in(call)
    if receive.state == MATCHED:
        receive.advance(not receive.group.engine.threaded)
    receive.group.check_failure()
    return Operation.detach(receive)


cdef object call_wait(Call call, Operation operation, timeout):
    return operation.wait_in(call, timeout)


SEND, ISEND = guard(<Body>call_send), guard(<Body>call_isend)
RECV, IRECV = guard(<Body>call_recv), guard(<Body>call_irecv)


def wait_for(Handle request not None, timeout, /):
    """Needs no subscript, as a request keeps its result."""
    operation = request._operation
    if operation.is_settled and operation.error is None:
        operation.group.seconds_for(timeout)
        return operation.result
    return run_guarded(<Body>call_wait, operation, timeout)


cdef inline int64_t small_number(value) noexcept:
    """Gives a plain int's value, or -1 for anything else and for one that is too long."""
    cdef int overflow
    return PyLong_AsLongLongAndOverflow(value, &overflow) if type(value) is int else -1


cdef inline bint is_seconds(timeout) except -1:
    return (type(timeout) is float or type(timeout) is int) and <double>timeout >= 0


ANY_RANK = object()  # as a receive's source
cdef object ANYONE = ANY_RANK
