"""What shared memory needs of C: a file, atomics, futexes, and copies between processes."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EFAULT, ESRCH, errno
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, mmap,
    mprotect, munmap,
)

from commlib cimport primitives

cdef extern from *:
    """
    #include <errno.h>
    #include <stdatomic.h>
    #include <sys/uio.h>
    #define WORD(at) ((_Atomic unsigned long long*)(at))
    #define load_word(at) atomic_load(WORD(at))
    #define store_word(at, value) atomic_store_explicit(WORD(at), value, memory_order_relaxed)
    #define publish_word(at, value) atomic_store(WORD(at), value)
    #define add_word(at, change) atomic_fetch_add(WORD(at), change)
    #define swap_word(at, old, value) atomic_compare_exchange_strong(WORD(at), old, value)
    #define fence() atomic_thread_fence(memory_order_seq_cst)
    #ifdef __linux__
    #include <fcntl.h>
    #include <limits.h>
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define LOW_HALF(at) ((at) + 4 * (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__))
    static void sleep_on(char* at, unsigned value, double seconds) {
        struct timespec most = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
        syscall(SYS_futex, LOW_HALF(at), FUTEX_WAIT, value, &most, NULL, 0);
    }
    /* A Python built for an old glibc, such as conda's, has neither these calls nor their flags. */
    static int open_nameless(const char* name) {
        const int close_on_exec = 1, allow_seals = 2, add_seals = 1033, never_shrink = 2;
        int descriptor = syscall(SYS_memfd_create, name, close_on_exec | allow_seals);
        if (descriptor < 0 || !fcntl(descriptor, add_seals, never_shrink)) return descriptor;
        close(descriptor);
        return -1;
    }
    #define wake_all(at) syscall(SYS_futex, LOW_HALF(at), FUTEX_WAKE, INT_MAX, NULL, NULL, 0)
    #define read_two(pid, own, theirs) process_vm_readv(pid, own, 2, theirs, 2, 0)
    #define write_two(pid, own, theirs) process_vm_writev(pid, own, 2, theirs, 2, 0)
    #else
    #define sleep_on(at, value, seconds) (void)0
    #define open_nameless(name) (errno = ENOSYS, -1)
    #define wake_all(at) (void)0
    #define read_two(pid, own, theirs) (errno = ENOSYS, -1)
    #define write_two read_two
    #endif
    """
    cdef struct iovec:
        void* iov_base
        size_t iov_len
    word load_word(char* at) nogil
    void store_word(char* at, word value) nogil
    void publish_word(char* at, word value) nogil
    void add_word(char* at, word change) nogil
    bint swap_word(char* at, word* old, word value) nogil
    void fence() nogil
    void sleep_on(char* at, unsigned value, double seconds) nogil
    int open_nameless(const char* name)
    void wake_all(char* at) nogil
    Py_ssize_t read_two(int pid, iovec* own, iovec* theirs) nogil
    Py_ssize_t write_two(int pid, iovec* own, iovec* theirs) nogil


@cython.final
cdef class Region:
    """A mapped part of a file, or private memory if there is none. Every access is checked."""

    def __cinit__(self, int descriptor, long long offset, Py_ssize_t size):
        cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS if descriptor < 0 else MAP_SHARED
        cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, descriptor, offset)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self._data, self._size = <char*>data, size

    def __dealloc__(self):
        if self._size:
            munmap(self._data, self._size)

    cpdef word address(self):
        return <word><size_t>self._data

    cpdef int seal(self) except -1:
        """Makes every access fail for good, as the addresses are never given back."""
        cdef Py_ssize_t size = self._size
        self._size = 0
        if mprotect(self._data, size, PROT_NONE):
            PyErr_SetFromErrno(OSError)
        return 0

    cdef inline char* _at(self, Py_ssize_t at, Py_ssize_t nbytes) except NULL:
        if at < 0 or nbytes < 0 or nbytes > self._size - at:
            raise ValueError("a place is outside the shared memory")
        return self._data + at

    cpdef word load(self, Py_ssize_t at):
        return load_word(self._at(at, 8))

    cpdef int store(self, Py_ssize_t at, word value) except -1:
        store_word(self._at(at, 8), value)
        return 0

    cpdef int publish(self, Py_ssize_t at, word value) except -1:
        """Stores a word after all earlier reads and writes, and before all later loads."""
        publish_word(self._at(at, 8), value)
        return 0

    cpdef int add(self, Py_ssize_t at, long long change) except -1:
        add_word(self._at(at, 8), <word>change)
        return 0

    cpdef bint swap(self, Py_ssize_t at, word old, word value) except -1:
        """Stores a word only if it is still `old`."""
        return swap_word(self._at(at, 8), &old, value)

    cpdef int write(self, Py_ssize_t at, source, Py_ssize_t start, Py_ssize_t nbytes) except -1:
        primitives.move(self._at(at, nbytes), primitives.part(source, start, nbytes, False), nbytes)
        return 0

    cpdef int read(self, Py_ssize_t at, target, Py_ssize_t start, Py_ssize_t nbytes) except -1:
        primitives.move(primitives.part(target, start, nbytes, True), self._at(at, nbytes), nbytes)
        return 0

    cpdef int sleep(self, Py_ssize_t at, word value, double seconds) except -1:
        """Sleeps while the word has this value, until `wake`, a signal, or the time is up."""
        cdef char* place = self._at(at, 8)
        with nogil:
            sleep_on(place, <unsigned>value, seconds)
        return 0

    cpdef int wake(self, Py_ssize_t at) except -1:
        wake_all(self._at(at, 8))
        return 0


def new_file(bytes name):
    """Gives the descriptor of an empty file in memory, which nobody can shrink."""
    cdef int descriptor = open_nameless(name)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


cpdef word address_of(buffer):
    return <word><size_t>primitives.part(buffer, 0, 1, False)


cpdef int read_process(
    int pid, word address, target, Py_ssize_t start, Py_ssize_t nbytes, word proof_at, word proof
) except -1:
    """Copies another process's bytes, and then checks a word of its. Gives 0, or an errno."""
    cdef iovec own[2]
    cdef iovec theirs[2]
    cdef word found = 0
    cdef Py_ssize_t copied
    own[0], own[1] = iovec(primitives.part(target, start, nbytes, True), nbytes), iovec(&found, 8)
    theirs[0], theirs[1] = iovec(<void*><size_t>address, nbytes), iovec(<void*><size_t>proof_at, 8)
    with nogil:
        copied = read_two(pid, own, theirs)
        failure = errno
        fence()
    if copied != nbytes + 8:
        return failure if copied < 0 else EFAULT
    return 0 if found == proof else ESRCH


cpdef bint write_process(
    int pid, word gate, word address, source, Py_ssize_t start, Py_ssize_t nbytes,
    Region tally, Py_ssize_t at, word if_written, word if_not,
) except -1:
    """Copies bytes to another process, unless a first word cannot be written at `gate` there.

    It adds its outcome to a word of `tally` before it waits for the interpreter's lock.
    """
    cdef iovec own[2]
    cdef iovec theirs[2]
    cdef char* count = tally._at(at, 8)
    cdef bint written
    own[0], own[1] = iovec(&gate, 8), iovec(primitives.part(source, start, nbytes, False), nbytes)
    theirs[0], theirs[1] = iovec(<void*><size_t>gate, 8), iovec(<void*><size_t>address, nbytes)
    with nogil:
        written = write_two(pid, own, theirs) == nbytes + 8
        add_word(count, if_written if written else if_not)
    return written
