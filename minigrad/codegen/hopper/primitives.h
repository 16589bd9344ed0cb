// Hopper's instructions, one to a function. The emulator has its own of each.
#ifdef __CUDA_ARCH__
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
struct __align__(64) TensorMap { u64 opaque[16]; };

INLINE u32 shared_address(const void *at) { return (u32)__cvta_generic_to_shared(at); }

INLINE u32 multiprocessor() {
    u32 number;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
    return number;
}

// A barrier in shared memory. A phase ends when `count` arrivals and all expected bytes have come.
INLINE void make_barrier(u64 *barrier, int count) {
    PTX("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count));
}

INLINE void arrive(u64 *barrier) {
    PTX("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)));
}

INLINE void arrive_expecting(u64 *barrier, int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes));
}

// Until the phase of that parity has ended. The one before the first counts as ended.
INLINE void await(u64 *barrier, u32 parity) {
    PTX("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @!p bra AGAIN; }" ::"r"(shared_address(barrier)), "r"(parity));
}

// Numbered barriers, for some of a block's warps.
INLINE void meet(int number, int threads) { PTX("bar.sync %0, %1;" ::"r"(number), "r"(threads)); }

INLINE void pass(int number, int threads) { PTX("bar.arrive %0, %1;" ::"r"(number), "r"(threads)); }

// Lets the copy engine and the tensor cores see what this thread has written to shared memory.
INLINE void publish() { PTX("fence.proxy.async.shared::cta;" ::); }

INLINE void prefetch_map(const TensorMap &map) { PTX("prefetch.tensormap [%0];" ::"l"(&map)); }

// What lies past an edge arrives as zeros.
INLINE void fetch_box(char *to, const TensorMap &map, int x, int y, int z, u64 *barrier) {
    PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y),
        "r"(z), "r"(shared_address(barrier)));
}

// The same, but the L2 cache drops these bytes first, and so keeps the kernels' code and activations.
INLINE void stream_box(char *to, const TensorMap &map, int x, int y, int z, u64 *barrier) {
    PTX("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        " cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(shared_address(to)), "l"(&map), "r"(x),
        "r"(y), "r"(z), "r"(shared_address(barrier)));
}

// Adds a box of floats to memory. What lies past an edge is dropped.
INLINE void add_box(const TensorMap &map, int x, int y, int z, char *from) {
    PTX("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group"
        " [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(from)));
    PTX("cp.async.bulk.commit_group;" ::);
}

// Until this thread's boxes have been read, or with `written` have reached memory.
template <bool written> INLINE void finish_boxes() {
    if (written) PTX("cp.async.bulk.wait_group 0;" ::);
    else PTX("cp.async.bulk.wait_group.read 0;" ::);
}

// Four 8x8 matrices of halves, as the tensor cores hold them. Each lane names where a row goes.
template <bool flipped> INLINE void store_matrices(char *row, const u32 *pairs) {
#define STORE(how) PTX("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
        ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]))
    if (flipped) STORE(".trans");
    else STORE("");
}

// 16 bytes, or zeros.
INLINE void copy_run(char *to, const void *from, bool present) {
    PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
        "r"(present ? 16 : 0));
}

INLINE void arrive_after_copies(u64 *barrier) {
    PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)));
}

INLINE void begin_products() { PTX("wgmma.fence.sync.aligned;" ::); }

INLINE void commit_products() { PTX("wgmma.commit_group.sync.aligned;" ::); }

template <int left> INLINE void finish_products() {
    PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(left));
}

// Keeps the compiler from moving a use of these registers across a product or its end.
template <class T, int N> INLINE void pin(T (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        if constexpr ((T)0.5f) asm volatile("" : "+f"(x[i])::"memory");
        else asm volatile("" : "+r"(x[i])::"memory");
    }
}

template <int count> INLINE void give_registers() {
    PTX("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count> INLINE void take_registers() {
    PTX("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

INLINE f32 two_to(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Right but for the last bit or two. It takes tiny numbers for zero.
INLINE f32 rough_inverse_root(f32 x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 2^-11 of its value, as float16 is.
INLINE f32 quick_tanh(f32 x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif
