typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8, e4m3, e5m2; typedef unsigned short u16, f16, bf16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;

INLINE u32 f32_to_bits(f32 x) { union { f32 f; u32 u; } both = {x}; return both.u; }

INLINE f32 f32_from_bits(u32 x) { union { u32 u; f32 f; } both = {x}; return both.f; }

INLINE u64 f64_to_bits(f64 x) { union { f64 f; u64 u; } both = {x}; return both.u; }

INLINE f64 f64_from_bits(u64 x) { union { u64 u; f64 f; } both = {x}; return both.f; }

INLINE f32 bf16_to_f32(bf16 x) { return f32_from_bits((u32)x << 16); }

INLINE bf16 f32_to_bf16(f32 x) {
#ifdef __CUDA_ARCH__
    u32 pair;  // the paired conversion has four times the throughput of the single one
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
    return pair;
#else
    u32 bits = f32_to_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE f32 f16_to_f32(f16 x) {
#ifdef __CUDA_ARCH__
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x));
    return result;
#else
    // Read as if it were normal, a subnormal value is too large, and twice that is 2^-14 too large.
    f32 normal = f32_from_bits(((u32)x << 13 & 0xfffe000) + 0x70000000) * 0x1p-112f;
    u32 first = f32_to_bits(normal), second = f32_to_bits(2 * normal - 0x1p-14f);
    return f32_from_bits((first < second ? first : second) | ((u32)x << 16 & 0x80000000));
#endif
}

INLINE f16 f32_to_f16(f32 x) {
#ifdef __CUDA_ARCH__
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
    return result;
#else
    // Adding a power of two rounds it, and leaves its code in the last bits. Branches would keep a
    // compiler from vectorizing this.
    u32 bits = f32_to_bits(x), given = bits & 0x7fffffff;
    u32 size = given < 0x47800000 ? given : 0x47800000;
    u32 power = ((size > 0x38800000 ? size : 0x38800000) & 0x7f800000) + (13 << 23);
    u32 code = f32_to_bits(f32_from_bits(size) + f32_from_bits(power)) + ((power - 0x3f000000) >> 13);
    return (bits >> 16 & 0x8000) | code | ((0x7f800000 - given) >> 22 & 0x200);
#endif
}

INLINE f32 e5m2_to_f32(e5m2 x) { return f16_to_f32(x << 8); }

INLINE f32 e4m3_to_f32(e4m3 x) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
    return f16_to_f32(pair);
#else
    return f16_to_f32((x & 0x7f) == 0x7f ? 0x7e00 : (x & 0x80) << 8 | (x & 0x7f) << 7) * 256.0f;
#endif
}

// Adding a power of two rounds a subnormal result. Whatever is too large gets the code `most`.
INLINE u8 to_fp8(f32 x, u32 mantissa, u32 bias, u32 most) {
    u32 bits = f32_to_bits(x), size = bits & 0x7fffffff, cut = 23 - mantissa;
    u32 lining = (128 - bias + cut) << 23;
    u32 small = f32_to_bits(f32_from_bits(size) + f32_from_bits(lining)) - lining;
    u32 normal = (size - ((127 - bias) << 23) + (1 << (cut - 1)) - 1 + (size >> cut & 1)) >> cut;
    u32 code = size < (128 - bias) << 23 ? small : normal < most ? normal : most;
    return (bits >> 24 & 0x80) | (size > 0x7f800000 ? 0x7f : code);
}

INLINE e5m2 f32_to_e5m2(f32 x) {
#if __CUDA_ARCH__ >= 890
    u16 pair;  // it stops at the largest finite code, and the next is infinity
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair + (fabsf(x) >= 61440.0f);
#else
    return to_fp8(x, 2, 15, 0x7c);
#endif
}

INLINE e4m3 f32_to_e4m3(f32 x) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
#else
    return to_fp8(x, 3, 7, 0x7e);
#endif
}

INLINE f32 max_f32(f32 x, f32 y) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
#else
    f32 larger = x > y ? x : y;  // GCC vectorizes a chain of these only with the two tests apart
    return x != x ? x : larger;
#endif
}

INLINE f32 min_f32(f32 x, f32 y) {
    f32 smaller = x < y ? x : y;
    return x != x ? x : smaller;
}

INLINE f64 max_f64(f64 x, f64 y) { return (x > y) | (x != x) ? x : y; }

INLINE f64 min_f64(f64 x, f64 y) { return (x < y) | (x != x) ? x : y; }

INLINE i32 saturate_i32(f64 x) {
    return x != x ? 0 : x >= 2147483647.0 ? 2147483647 : x <= -2147483648.0 ? ~2147483647 : (i32)x;
}

INLINE i64 saturate_i64(f64 x) {
    const i64 most = 9223372036854775807LL;
    return x != x ? 0 : x >= 9223372036854775808.0 ? most : x <= (f64)~most ? ~most : (i64)x;
}

INLINE u64 saturate_u64(f64 x) { return x >= 18446744073709551616.0 ? ~0ULL : x > 0 ? (u64)x : 0; }
