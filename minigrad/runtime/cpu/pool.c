// The CPU's thread pool. The calling thread always works too, and waits only for chunks that a
// helper has really begun, so a helper that the system has not scheduled delays nothing.

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum {
    ALIGNMENT = 256,
    CHUNKS_PER_THREAD = 8,
    MOST_THREADS = 1024,  // as in backend.py
    SPIN_NANOSECONDS = 50000,  // covers the gap between launches; longer would starve other work
    STACK_BYTES = 8 << 20,
};

// Python packs these back to back, every field in 64 bits.
typedef struct {
    void (*kernel)(void **arguments, long begin, long end, char *scratch);
    long items, scratch_bytes, argument_count;
    void *arguments[];
} Launch;

// Where one thread sleeps until a condition holds.
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_int sleepers;
} Gate;

static struct {
    atomic_int owned;  // a caller is using the helpers
    long started;
    atomic_long helpers;  // how many of them may work on the current launch
    // A launch cannot end while a claimed chunk is unfinished, so whoever has one may read these.
    Launch *launch;
    long chunks;
    atomic_int out_of_memory;
    Gate work[MOST_THREADS], done;
    _Alignas(128) atomic_long unclaimed;
    _Alignas(128) atomic_long unfinished;
} pool;

static pthread_key_t scratch_key;  // a block whose first word is the size of the scratch after it

static char *thread_scratch(long bytes) {
    char *block = pthread_getspecific(scratch_key);
    if (!block || *(long *)block < bytes) {
        void *larger;
        if (posix_memalign(&larger, ALIGNMENT, ALIGNMENT + bytes)) return NULL;
        free(block);
        pthread_setspecific(scratch_key, block = larger);
        *(long *)block = bytes;
    }
    return block + ALIGNMENT;
}

static int run_items(Launch *launch, long begin, long end) {
    char *scratch = thread_scratch(launch->scratch_bytes);
    if (scratch && begin < end) launch->kernel(launch->arguments, begin, end, scratch);
    return !scratch;
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void wait_until(Gate *gate, int (*ready)(long), long argument) {
    for (long start = nanoseconds(); nanoseconds() - start < SPIN_NANOSECONDS;) {
        if (ready(argument)) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    pthread_mutex_lock(&gate->mutex);
    gate->sleepers++;  // before the check: either we see the change, or `wake` sees us
    while (!ready(argument)) pthread_cond_wait(&gate->changed, &gate->mutex);
    gate->sleepers--;
    pthread_mutex_unlock(&gate->mutex);
}

static void wake(Gate *gate) {
    if (!gate->sleepers) return;
    pthread_mutex_lock(&gate->mutex);
    pthread_mutex_unlock(&gate->mutex);
    pthread_cond_signal(&gate->changed);
}

static int has_work(long helper) { return pool.unclaimed > 0 && helper < pool.helpers; }
static int is_finished(long unused) { return pool.unfinished == 0; }

static long chunk_start(long chunk) {
    long size = pool.launch->items / pool.chunks, longer = pool.launch->items % pool.chunks;
    return chunk * size + (chunk < longer ? chunk : longer);
}

// The caller is helper -1. Each thread wakes two more, so no more wake than the launch can use.
static void run_chunks(long helper) {
    for (long next = 2 * helper + 2; next < 2 * helper + 4; next++)
        if (has_work(next)) wake(&pool.work[next]);
    for (long left; (left = pool.unclaimed) > 0 && helper < pool.helpers;) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
        long chunk = pool.chunks - left;
        if (run_items(pool.launch, chunk_start(chunk), chunk_start(chunk + 1)))
            pool.out_of_memory = 1;
        if (--pool.unfinished == 0) wake(&pool.done);
    }
}

static void *helper_main(void *number) {
    for (;;) {
        wait_until(&pool.work[(long)number], has_work, (long)number);
        run_chunks((long)number);
    }
    return NULL;
}

// If the system refuses a thread, the others do its share.
static void start_helpers(long count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t blocked, before;  // signals are for Python's threads, except those that report faults
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t thread; pool.started < count; pool.started++)
        if (pthread_create(&thread, &attributes, helper_main, (void *)pool.started)) break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

static int run_launch(Launch *launch, long threads) {
    // A caller that finds the helpers busy with another's launch works alone.
    if (launch->items <= 1 || threads <= 1 || atomic_exchange(&pool.owned, 1))
        return run_items(launch, 0, launch->items);
    if (pool.started < threads - 1) start_helpers(threads - 1);
    long most = threads * CHUNKS_PER_THREAD;
    pool.launch = launch;
    pool.chunks = launch->items < most ? launch->items : most;
    pool.helpers = (launch->items < threads ? launch->items : threads) - 1;
    pool.unfinished = pool.chunks;
    pool.unclaimed = pool.chunks;
    run_chunks(-1);
    if (pool.unfinished) wait_until(&pool.done, is_finished, 0);
    int failed = atomic_exchange(&pool.out_of_memory, 0);
    pool.owned = 0;
    return failed;
}

// Runs `count` launches in order. Returns 0, or the size of a scratch that could not be allocated.
long run_launches(Launch *launch, long count, long threads) {
    for (; count--; launch = (Launch *)(launch->arguments + launch->argument_count))
        if (run_launch(launch, threads)) return ALIGNMENT + launch->scratch_bytes;
    return 0;
}

// A forked child has none of its parent's helpers, and starts its own when it needs them.
static void reset(void) {
    pool.owned = 0, pool.started = 0, pool.unclaimed = 0, pool.unfinished = 0;  // for Clang 14
    pool.out_of_memory = 0;
    pool.done = (Gate){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    for (int helper = 0; helper < MOST_THREADS; helper++) pool.work[helper] = pool.done;
}

__attribute__((constructor)) static void initialize(void) {
    reset();
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, reset);
}
