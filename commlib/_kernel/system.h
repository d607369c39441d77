/* All that the kernel asks of one operating system or processor.
 *
 * Elsewhere than on Linux, `open_nameless` fails, so ranks share no memory and use their backend.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "commlib needs a 64-bit little-endian processor");

#define this_thread() ((long)pthread_self())
#define load_word(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define store_word(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define add_word(word, change) __atomic_fetch_add(word, change, __ATOMIC_SEQ_CST)
#define fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static inline int swap_word(uint64_t *word, uint64_t old, uint64_t value) {
    return __atomic_compare_exchange_n(word, &old, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

#ifdef __x86_64__
#define relax() __asm__ volatile("pause")
#define own_line(line) __asm__ volatile("prefetchw (%0)" : : "r"(line))
#else
#define relax() __asm__ volatile("" : : : "memory")
#define own_line(line) __builtin_prefetch(line, 1)
#endif

/* An AMD core reads memory twice as fast as it reads the cache of a core on another chiplet. So
 * there, it can pay to store values for another process past the caches. */
#ifdef __x86_64__
#include <cpuid.h>
#include <emmintrin.h>

static int has_slow_far_caches(void) {
    unsigned vendor, unused[3];
    __cpuid(0, unused[0], vendor, unused[1], unused[2]);
    return vendor == signature_AMD_ebx;
}

static void copy_past_caches(char *into, const char *start, size_t nbytes) {
    size_t at = nbytes < 64 ? 0 : -(size_t)into % 64;
    memcpy(into, start, at);
    for (size_t end = nbytes - (nbytes - at) % 64; at < end; at += 16)
        _mm_stream_si128((__m128i *)(into + at), _mm_loadu_si128((const __m128i *)(start + at)));
    memcpy(into + at, start + at, nbytes - at);
    _mm_sfence();
}
#else
#define has_slow_far_caches() 0
#define copy_past_caches memcpy
#endif

static inline void prefetch_to_read(char *line, char *end) {
    for (; line < end; line += 64) __builtin_prefetch(line);
}

static inline void prefetch_to_write(char *line, char *end) {
    for (; line < end; line += 64) own_line(line);
}

/* Reads one byte of each page, so that any of them that is on a disk has come in. */
static inline void page_in(const volatile char *start, size_t nbytes) {
    for (size_t at = 0; at < nbytes; at += 4096) (void)start[at];
    (void)start[nbytes - 1];
}

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>

/* Sleeps while the low half of the word has this value. */
static void sleep_on(uint64_t *word, uint32_t value, double seconds) {
    struct timespec most = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    syscall(SYS_futex, word, FUTEX_WAIT, value, &most, NULL, 0);
}

static void wake_all(uint64_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
}

/* A Python built for an old glibc, such as conda's, has neither these calls nor their flags. */
static int open_nameless(const char *name) {
    const int close_on_exec = 1, allow_seals = 2, add_seals = 1033, never_shrink = 2;
    int descriptor = syscall(SYS_memfd_create, name, close_on_exec | allow_seals);
    if (descriptor < 0 || !fcntl(descriptor, add_seals, never_shrink)) return descriptor;
    close(descriptor);
    return -1;
}

static ssize_t copy_between(int write, int pid, struct iovec *own, struct iovec *theirs, long n) {
    long call = write ? SYS_process_vm_writev : SYS_process_vm_readv;
    return syscall(call, (long)pid, own, n, theirs, n, 0L);
}
#else
#define sleep_on(word, value, seconds) usleep((seconds) * 1e6)
#define wake_all(word) (void)0
#define open_nameless(name) (errno = ENOSYS, -1)
#define copy_between(write, pid, own, theirs, n) (errno = ENOSYS, -1)
#endif
