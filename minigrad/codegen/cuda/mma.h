// Two half-precision values in one word, rounded from floats, the first in the low half.
template <bool brain> INLINE u32 round_pair(f32 low, f32 high) {
#ifdef __CUDA_ARCH__
    u32 pair;
    if (brain) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    if (brain) return f32_to_bf16(low) | (u32)f32_to_bf16(high) << 16;
    return f32_to_f16(low) | (u32)f32_to_f16(high) << 16;
#endif
}

INLINE u32 and_or(u32 x, u32 mask, u32 bits) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
#else
    return x & mask | bits;
#endif
}

INLINE u32 join_pair(u16 low, u16 high) {
#ifdef __CUDA_ARCH__
    u32 pair;
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(low), "h"(high));
    return pair;
#else
    return low | (u32)high << 16;
#endif
}

// Each half of a word times `factor` plus `addend`, rounded once.
template <bool brain> INLINE u32 scale_pair(u32 pair, u16 factor, u16 addend) {
#ifdef __CUDA_ARCH__
    u32 factors = join_pair(factor, factor), addends = join_pair(addend, addend);
    if (brain) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    return pair;
#else
    auto wide = [](u16 half) { return brain ? bf16_to_f32(half) : f16_to_f32(half); };
    f32 times = wide(factor), plus = wide(addend);
    return round_pair<brain>(wide(pair) * times + plus, wide(pair >> 16) * times + plus);
#endif
}

// A warp adds a [16, 16] by [8, 16] product to its [16, 8] sums. Lane 4 * g + t brings the t-th
// four elements of rows g (a0, a2) and g + 8 (a1, a3), and of row g of the other operand. It holds
// columns 2 * t and 2 * t + 1 of those two rows of the sums.
template <bool brain> INLINE void multiply_add(f32 *sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#ifdef __CUDA_ARCH__
#define MMA(type) asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if (brain) MMA("bf16");
    else MMA("f16");
#else
    int lane = threadIdx.x % 32;
    for (int t = 0; t < 4; t++) {
        u64 a[2] = {a0 | (u64)a2 << 32, a1 | (u64)a3 << 32}, b[2];
        for (int i = 0; i < 2; i++) {
            a[i] = __shfl_sync(~0u, a[i], lane / 4 * 4 + t);
            b[i] = __shfl_sync(~0u, b0 | (u64)b1 << 32, (lane % 4 * 2 + i) * 4 + t);
        }
        for (int i = 0; i < 16; i++) {
            u16 x = a[i / 8] >> i % 4 * 16, y = b[i / 4 % 2] >> i % 4 * 16;
            sums[i / 4] += brain ? bf16_to_f32(x) * bf16_to_f32(y) : f16_to_f32(x) * f16_to_f32(y);
        }
    }
#endif
}

// Conversions are slow, and one instruction makes two.
template <int N> INLINE Pack<f32, N> widened_e4m3(Pack<e4m3, N> codes) {
    Pack<f32, N> values;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
#if __CUDA_ARCH__ >= 890
        u16 both[2], low, high;
        u32 word = reinterpret<Pack<u32, N / 4>>(codes).at[i / 4], pair;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(both[0]), "=h"(both[1]) : "r"(word));
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(both[i / 2 % 2]));
        asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
        values.at[i] = f16_to_f32(low), values.at[i + 1] = f16_to_f32(high);
#else
        values.at[i] = e4m3_to_f32(codes.at[i]), values.at[i + 1] = e4m3_to_f32(codes.at[i + 1]);
#endif
    }
    return values;
}
