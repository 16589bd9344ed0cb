#define INLINE static __device__ __forceinline__
#define MATH(name) name

template <class T, int N> struct __align__(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T at[N];
};

template <class To, class From> INLINE To reinterpret(From value) {
    union { From from; To to; } both = {value};
    return both.to;
}

// The next kernel may start while this one runs, and waits here until this one's results are out.
INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The L2 cache is coherent, so this is safe even before the previous kernel has finished.
INLINE void prefetch(const void *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// For a warp that reads a little of many rows. It spares the L1 cache, and has L2 take 256 bytes
// and drop them first.
INLINE Pack<unsigned, 4> load_once(const void *address) {
#ifdef __CUDA_ARCH__
    Pack<unsigned, 4> words;
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
                 " ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32"
                 " {%0, %1, %2, %3}, [%4], policy; }"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(__cvta_generic_to_global(address)));
    return words;
#else
    return *(const Pack<unsigned, 4> *)address;
#endif
}

// The caches drop these bytes first, and so keep the kernels' code and their vectors.
INLINE Pack<unsigned, 4> load_streamed(const void *address) {
#ifdef __CUDA_ARCH__
    Pack<unsigned, 4> words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(__cvta_generic_to_global(address)));
    return words;
#else
    return *(const Pack<unsigned, 4> *)address;
#endif
}

// Adds each of a power of two of values over a warp. Its halves divide the values between them as
// long as there are several, which takes fewer shuffles than adding each by itself.
template <class T, int N> INLINE void add_over_warp(T (&own)[N], T *totals) {
    int first = 0;
#pragma unroll
    for (int step = 0; step < 5; step++) {
        int gap = 16 >> step, half = N / 2 >> step;
        bool upper = half && threadIdx.x & gap;
        first += upper * half;
#pragma unroll
        for (int i = 0; i < (half ? half : 1); i++) {
            T low = own[i], high = own[i + half];
            own[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, gap);
        }
    }
#pragma unroll
    for (int i = 0; i < (N + 31) / 32; i++)
        if (threadIdx.x % ((N + 31) / N) == 0) totals[first + i] = own[i];
}

template <int N> INLINE void add_atomically(float *first, Pack<float, N> values) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        const float *four = values.at + i;
#if __CUDA_ARCH__ >= 900
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(first + i),
                     "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
#else
        for (int j = 0; j < 4; j++) atomicAdd(first + i + j, four[j]);
#endif
    }
}

// Any combination of any type, by swapping the aligned word that holds the element.
template <class Word, class T, class Combine> INLINE void atomically(T *element, Combine combine) {
    Word *word = (Word *)((unsigned long long)element & ~(sizeof(Word) - 1));
    int place = element - (T *)word;
    for (Word seen = *word, expected = ~seen; seen != expected;) {
        union { Word whole; T parts[sizeof(Word) / sizeof(T)]; } changed = {expected = seen};
        changed.parts[place] = combine(changed.parts[place]);
        seen = atomicCAS(word, expected, changed.whole);
    }
}

#ifdef __CUDA_ARCH__
// Right but for the last bit or two. It takes tiny numbers for zero. The emulator has its own.
INLINE float rough_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

// CUDA's own division branches on rare inputs, so a thread works on one element at a time. This is
// for kernels with too few warps to fill the gaps. It rounds as that does, except in the last bit
// of a quotient whose dividend is below 2^-100 or which is subnormal.
INLINE float div_f32(float x, float y) {
    float scale = fabsf(y) > 0x1p126f ? 0.25f : fabsf(y) < 0x1p-126f ? 0x1p24f : 1;
    x *= scale, y *= scale;
    float rough = rough_inverse(y), inverse = fmaf(fmaf(-y, rough, 1), rough, rough);
    float first = x * inverse, better = fmaf(fmaf(-y, first, x), inverse, first);
    return fabsf(better) > 0 ? better : x * rough;
}
