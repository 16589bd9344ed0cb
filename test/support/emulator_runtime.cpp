// Runs a grid of CUDA threads as fibers, and checks each access that they make.
//
// Kernels are compiled so that they call the sanitizers' hooks, and the hooks are defined here. So
// a bad access is known to the byte, and ends the launch with a message instead of ending the
// process.

#define EMULATOR_RUNTIME
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "emulator_shim.h"
#include "emulator_hopper.h"

struct Kernel { void (*entry)(Word *slots); char *library, *shared_start, *shared_end; };
struct Range { Word start, end; };
enum State { READY, AT_WARP, AT_BLOCK, WAITING, FINISHED };
struct Fiber {
    void *jump[5];
    State state;
    Exchange kind;
    unsigned mask;
    int source;
    Word sent, received;
    bool (*over)(void *subject, int value);  // for one that is WAITING
    void *subject;
    int value;
};

constexpr int MOST_THREADS = 1024, MOST_SHARED = 256 << 10;
constexpr long STACK_BYTES = (512 << 10) + 192;  // not a power of two, to spread over cache sets

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) char emulator_dynamic_shared[MOST_SHARED];
}
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES];
static Fiber fibers[MOST_THREADS];
static int started;  // the fibers that are parked at the top of `fiber_main`
static void *scheduler[5];
static char fault[512];
static struct {
    Kernel *kernel;
    Word *slots;
    long pointers, shared_bytes;
    Range *ranges;
    long range_count;
} launch;

__attribute__((noipa)) static void jump(void **to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void swap(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}
static Fiber &pause_as(State state) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.state = state;
    swap(fiber.jump, scheduler);
    return fiber;
}
static void fiber_main() {
    for (;;) {
        pause_as(FINISHED);
        launch.kernel->entry(launch.slots);
    }
}
__attribute__((noipa)) static void start_fiber(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void wait_until(bool (*over)(void *, int), void *subject, int value) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.over = over, fiber.subject = subject, fiber.value = value;
    if (!over(subject, value)) pause_as(WAITING);
}
static void check(Word address, Word size, const char *verb);

#include "emulator_hopper.cpp"

extern "C" void __syncthreads() { pause_as(AT_BLOCK); }
extern "C" Word emulator_exchange(Exchange kind, unsigned mask, Word value, int source_lane) {
    if (!(mask >> threadIdx.x % 32 & 1))
        emulator_fault("a warp operation whose mask omits the caller");
    Fiber &fiber = fibers[threadIdx.x];
    fiber.kind = kind, fiber.mask = mask, fiber.sent = value, fiber.source = source_lane;
    return pause_as(AT_WARP).received;
}
extern "C" void emulator_fault(const char *reason) {
    snprintf(fault, sizeof fault, "%s, in thread %u of block (%u, %u, %u)", reason, threadIdx.x,
             blockIdx.x, blockIdx.y, blockIdx.z);
    pause_as(FINISHED);
}

// Completes the warp operation that `leader` waits at, if every lane in its mask has arrived.
static bool exchange(Fiber *warp, int lanes, Fiber &leader) {
    unsigned present = 0, votes = 0;
    for (int lane = 0; lane < lanes; lane++) {
        Fiber &fiber = warp[lane];
        if (!(leader.mask >> lane & 1) || fiber.state == FINISHED) continue;
        if (fiber.state != AT_WARP || fiber.mask != leader.mask || fiber.kind != leader.kind)
            return false;
        present |= 1u << lane, votes |= unsigned(fiber.sent & 1) << lane;
    }
    for (int lane = 0; lane < lanes; lane++) {
        Fiber &fiber = warp[lane];
        if (!(present >> lane & 1)) continue;
        Word shuffled = present >> fiber.source & 1 ? warp[fiber.source].sent : ~Word(0);
        fiber.received = fiber.kind == BALLOT ? votes : shuffled, fiber.state = READY;
    }
    return true;
}

// A warp runs as far as it can before the next one starts, so that a missing barrier shows.
static void run_warp(int first, int lanes, bool backwards) {
    Fiber *warp = fibers + first;
    for (bool progress = true; progress;) {
        for (int step = 0; step < lanes; step++) {
            int lane = backwards ? lanes - 1 - step : step;
            if (warp[lane].state != READY) continue;
            threadIdx.x = first + lane;
            swap(scheduler, warp[lane].jump);
            if (*fault) return;
        }
        progress = false;
        for (int lane = 0; lane < lanes; lane++)
            if (warp[lane].state == AT_WARP) progress |= exchange(warp, lanes, warp[lane]);
    }
}

static void run_block(int threads, bool backwards) {
    Kernel &kernel = *launch.kernel;
    memset(kernel.shared_start, 0xff, kernel.shared_end - kernel.shared_start);
    memset(emulator_dynamic_shared, 0xff, launch.shared_bytes);
    for (int thread = 0; thread < threads; thread++) fibers[thread].state = READY;
    reset_hopper(threads);
    for (int ready = threads; ready && !*fault;) {
        for (int step = 0, warps = (threads + 31) / 32; step < warps && !*fault; step++) {
            int first = 32 * (backwards ? warps - 1 - step : step);
            run_warp(first, threads - first < 32 ? threads - first : 32, backwards);
        }
        bool all_met = true;
        for (int i = 0; i < threads; i++)
            all_met &= fibers[i].state == AT_BLOCK || fibers[i].state == FINISHED;
        int stuck = -1;
        for (int i = ready = 0; i < threads; i++) {
            Fiber &fiber = fibers[i];
            bool over = fiber.state == WAITING && fiber.over(fiber.subject, fiber.value);
            if (over || (fiber.state == AT_BLOCK && all_met)) fiber.state = READY, ready++;
            else if (fiber.state != FINISHED && stuck < 0) stuck = i;
        }
        if (!ready && stuck >= 0 && !*fault)
            snprintf(fault, sizeof fault, "a deadlock: thread %d waits for what never comes", stuck);
    }
}

// `ranges` is the device memory that the kernel may touch, in order. Returns a fault, or "".
extern "C" const char *emulator_launch(Kernel *kernel, Word *slots, long pointers, Range *ranges,
                                       long range_count, Index *grid, long threads,
                                       long shared_bytes) {
    launch = {kernel, slots, pointers, shared_bytes, ranges, range_count};
    gridDim = *grid, blockDim = {unsigned(threads), 1, 1};
    if (*fault) *fault = started = 0;  // those fibers stopped inside a kernel
    while (started < threads) start_fiber(started++);
    bool backwards = false;  // blocks alternate, since either order can hide a race
    for (unsigned z = 0; z < gridDim.z; z++)
        for (unsigned y = 0; y < gridDim.y; y++)
            for (unsigned x = 0; x < gridDim.x && !*fault; x++, backwards = !backwards)
                blockIdx = {x, y, z}, run_block(threads, backwards);
    return fault;
}

static bool within(Word address, Word size, const void *start, Word length) {
    return address - Word(start) < length && address - Word(start) + size <= length;
}

static void check(Word address, Word size, const char *verb) {
    if (within(address, size, stacks[threadIdx.x], STACK_BYTES)) return;
    Range *range = launch.ranges;
    for (long count = launch.range_count; count > 1; count -= count / 2)
        if (range[count / 2].start <= address) range += count / 2;
    if (launch.range_count &&
        within(address, size, (void *)range->start, range->end - range->start))
        return;
    Kernel &kernel = *launch.kernel;
    if (within(address, size, kernel.library, kernel.shared_end - kernel.library)) return;
    if (within(address, size, emulator_dynamic_shared, launch.shared_bytes)) return;
    if (verb[0] == 'r' && within(address, size, launch.slots, 8 * launch.pointers)) return;
    for (Index *index : (Index *[]){&threadIdx, &blockIdx, &blockDim, &gridDim})
        if (within(address, size, index, sizeof *index)) return;

    char reason[256];
    long nearest = address - Word(emulator_dynamic_shared), pointer = -1;
    for (long each = 0; each < launch.pointers; each++) {
        long offset = address - launch.slots[each];
        if (__builtin_labs(offset) < __builtin_labs(nearest)) nearest = offset, pointer = each;
    }
    int length =
        sprintf(reason, "an out-of-bounds %s of %llu bytes, at byte %ld of ", verb, size, nearest);
    sprintf(reason + length, pointer < 0 ? "shared memory" : "pointer %ld", pointer);
    emulator_fault(reason);
}

static void fault_at(const char *problem, void *description) {
    struct Location { const char *file; unsigned line, column; };
    char reason[256];
    sprintf(reason, "%s on line %u", problem, ((Location *)description)->line);
    emulator_fault(reason);
}

extern "C" {
#define HOOKS(size)                                                              \
    void __asan_load##size##_noabort(Word address) { check(address, size, "read"); } \
    void __asan_store##size##_noabort(Word address) { check(address, size, "write"); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(Word address, Word size) { check(address, size, "read"); }
void __asan_storeN_noabort(Word address, Word size) { check(address, size, "write"); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char *) {}
void __asan_after_dynamic_init() {}
void __ubsan_handle_type_mismatch_v1(void *where) { fault_at("a misaligned access", where); }
void __ubsan_handle_out_of_bounds(void *where) { fault_at("an out-of-bounds array index", where); }
void __ubsan_handle_divrem_overflow(void *where) { fault_at("a division by zero", where); }
}
