typedef f32 Floats __attribute__((vector_size(4 * LANES), aligned(1)));
typedef u32 Words __attribute__((vector_size(4 * LANES), aligned(1)));
typedef i32 Ints __attribute__((vector_size(4 * LANES), aligned(1)));
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (Ints){__VA_ARGS__})
#endif
// Assembly, as including the intrinsics would take longer than compiling the kernel.
#if LANES == 16 && defined(__AVX512F__)
#define HALF "t"
#elif LANES == 8 && defined(__AVX2__) && defined(__F16C__)
#define HALF "x"
#endif
// Has a vector ready here: a compiler can neither put off the work on it, nor load it again.
#ifdef HALF
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#else
#define IN_REGISTER(x)
#endif

// A register that begins with `count` bytes, a power of two. Nothing after them is read.
// Up to 8 bytes are repeated to its end.
INLINE Words first_bytes(const void *from, int count) {
#define REPEAT(T) \
    if (count == sizeof(T)) { \
        typedef T Each __attribute__((vector_size(4 * LANES))); \
        T few; \
        return __builtin_memcpy(&few, from, sizeof few), (Words)((Each){0} + few); \
    }
    REPEAT(u8) REPEAT(u16) REPEAT(u32) REPEAT(u64)
    Words words = {0};
    if (count == 4 * LANES) return *(const Words *)from;
#ifdef HALF
    if (count == 16) __asm__("vmovups %1, %x0" : "=x"(words) : "m"(*(const u8(*)[16])from));
    else __asm__("vmovups %1, %t0" : "=x"(words) : "m"(*(const u8(*)[32])from));
#else
    __builtin_memcpy(&words, from, count);
#endif
    return words;
}

#define WIDENED(result, packed, T, instruction, part) \
    T narrow[sizeof(Words) / sizeof(T)]; \
    __builtin_memcpy(narrow, &packed, sizeof packed); \
    for (int lane = 0; lane < LANES; lane++) result[lane] = narrow[lane];
#ifdef HALF
#undef WIDENED
#define WIDENED(result, packed, T, instruction, part) \
    __asm__(instruction " %" part "1, %0" : "=v"(result) : "v"(packed));
#endif

INLINE Words widen_u8(Words x) { Words y = {0}; WIDENED(y, x, u8, "vpmovzxbd", "x") return y; }

INLINE Words widen_i8(Words x) { Words y = {0}; WIDENED(y, x, i8, "vpmovsxbd", "x") return y; }

INLINE Words widen_u16(Words x) { Words y = {0}; WIDENED(y, x, u16, "vpmovzxwd", HALF) return y; }

INLINE Words widen_i16(Words x) { Words y = {0}; WIDENED(y, x, i16, "vpmovsxwd", HALF) return y; }

INLINE Floats widen_bf16(Words x) { return (Floats)(widen_u16(x) << 16); }

INLINE Floats widen_f16(Words x) {
#ifdef HALF
    Floats y;
    WIDENED(y, x, f16, "vcvtph2ps", HALF)
    return y;
#else
    Words bits = widen_u16(x), size = bits & 0x7fff, small = (Words)(size < 0x400);
    Words moved = (size << 13) + 0x38000000 + ((Words)(size >= 0x7c00) & 0x38000000);
    Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
    return (Floats)((subnormal & small) | (moved & ~small) | (bits & 0x8000) << 16);
#endif
}

// Each of the first bytes, in the upper half of 16 bits.
INLINE Words raised_bytes(Words x) {
    typedef u8 Bytes __attribute__((vector_size(2 * LANES)));
    typedef u16 Shorts __attribute__((vector_size(4 * LANES)));
    union { Words whole; Bytes first; } both = {x};
    return (Words)(__builtin_convertvector(both.first, Shorts) << 8);
}

INLINE Floats widen_e5m2(Words x) { return widen_f16(raised_bytes(x)); }

INLINE Floats widen_e4m3(Words x) {
    typedef i16 Shorts __attribute__((vector_size(4 * LANES)));
    Shorts bits = (Shorts)raised_bytes(x) >> 1;  // the sign is now in the exponent's top bit too
    bits &= ~0x4000;
    return widen_f16((Words)(bits | ((bits + 0x80) & 0x4000))) * 256.0f;  // a NaN's carry gets there
}

INLINE Floats round_to_bf16(Floats x) {
    Words bits = (Words)x;
    return (Floats)(((bits + 0x7fff + (bits >> 16 & 1)) | (Words)(x != x)) & 0xffff0000);
}

INLINE Floats round_to_f16(Floats x) {
#ifdef HALF
    Words packed;
    __asm__("vcvtps2ph $0, %1, %" HALF "0" : "=v"(packed) : "v"(x));
    return widen_f16(packed);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = f16_to_f32(f32_to_f16(x[lane]));
    return x;
#endif
}

// Both products of the two bfloat16s in `left` with the two in each lane, added to the sums.
INLINE Floats add_pairs(Floats sums, const f32 *left, Floats right) {
    Words x = (Words){0} + *(const u32 *)left, y = (Words)right;
#if LANES == 16 && defined(__AVX512BF16__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(y));
    return sums;
#else
    sums += (Floats)(x & 0xffff0000) * (Floats)(y & 0xffff0000);
    return sums + (Floats)(x << 16) * (Floats)(y << 16);
#endif
}

// Makes pairs of neighbouring lines of `width` floats, which hold bfloat16 values. It reads and
// writes whole pairs, so an odd number of lines needs room for one more.
INLINE void pair_up(f32 *floats, i64 lines, int width) {
    u32 *bits = (u32 *)floats;
    if (lines % 2) __builtin_memset(bits + lines * width, 0, 4 * width);
    i64 outer = width == 1 ? 1 : (lines + 1) / 2, inner = width == 1 ? (lines + 1) / 2 : width;
    for (i64 i = 0; i < outer; i++)
#pragma omp simd
        for (i64 j = 0; j < inner; j++) {
            i64 from = width == 1 ? 2 * j : 2 * i * width + j;
            bits[i * width + j] = bits[from] >> 16 | bits[from + width];
        }
}

// Each half of the two, added to the other half. Lanes of `x` and of `y` alternate.
INLINE Floats folded(Floats x, Floats y) {
    return SHUFFLE(x, y, FIRST_HALVES) + SHUFFLE(x, y, SECOND_HALVES);
}

// The totals of four vectors.
INLINE void sum_each(f32 *totals, const Floats *x) {
    typedef f32 Four __attribute__((vector_size(16), aligned(1)));
    Floats all = folded(folded(x[0], x[2]), folded(x[1], x[3]));
#if LANES == 16
    all += SHUFFLE(all, all, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7);
#endif
    union { Floats whole; Four parts[LANES / 4]; } split = {all};
    *(Four *)totals = LANES == 4 ? split.parts[0] : split.parts[0] + split.parts[LANES > 4];
}

// The entries of `table` that the low bits of `places` choose.
INLINE Floats look_up(Floats table, Words places) {
    Floats chosen = {0};
#ifdef HALF
    __asm__("vpermps %2, %1, %0" : "=v"(chosen) : "v"(places), "v"(table));
#else
    for (int lane = 0; lane < LANES; lane++) chosen[lane] = table[places[lane] % LANES];
#endif
    return chosen;
}

// The same for a table of 16 in memory.
INLINE Floats pick_level(const f32 *levels, Words places) {
    Floats chosen = look_up(*(const Floats *)levels, places);
#if LANES == 8 && defined(HALF)
    Floats high = look_up(*(const Floats *)(levels + 8), places);
    __asm__("vblendvps %2, %1, %0, %0" : "+x"(chosen) : "x"(high), "x"(places << 28));
#elif LANES < 16
    for (int lane = 0; lane < LANES; lane++) chosen[lane] = levels[places[lane] % 16];
#endif
    return chosen;
}

// Reads LANES rows of `count` floats from `count` vectors, and writes each column as a vector.
INLINE void transpose(f32 *to, i64 to_stride, const f32 *from, i64 from_stride, int count) {
    Floats vectors[32], next[32];
#pragma GCC unroll 32
    for (int i = 0; i < count; i++) vectors[i] = *(const Floats *)(from + i * from_stride);
#pragma GCC unroll 1
    for (int round = 1; round < LANES && count > 1; round *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < count / 2; i++) {
            next[2 * i] = SHUFFLE(vectors[i], vectors[i + count / 2], FIRST_HALVES);
            next[2 * i + 1] = SHUFFLE(vectors[i], vectors[i + count / 2], SECOND_HALVES);
        }
#pragma GCC unroll 32
        for (int i = 0; i < count; i++) vectors[i] = next[i];
    }
#pragma GCC unroll 32
    for (int i = 0; i < count; i++) *(Floats *)(to + i * to_stride) = vectors[i];
}
