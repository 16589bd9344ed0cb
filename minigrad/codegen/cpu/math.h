INLINE f32 power_of_two(i32 exponent) { return f32_from_bits((u32)(exponent + 127) << 23); }

// These replace the C library's, whose calls and branches would keep a loop from vectorizing.
// The polynomials are minimax fits. Adding 1.5 * 2^23 rounds, and leaves the result in the low bits.
INLINE f32 scaled(f32 x, f32 shifted_exponent) {
    i32 exponent = f32_to_bits(shifted_exponent) - 0x4b400000, half = exponent >> 1;
    return x * power_of_two(half) * power_of_two(exponent - half);  // one alone could overflow
}

INLINE f32 exp2_near_zero(f32 r) {
    f32 p = (0.0001535336f * r + 0.0013398875f) * r + 0.009618437f;
    return (((p * r + 0.055503324f) * r + 0.24022648f) * r + 0.6931472f) * r + 1;
}

// To float16 and back, in half the work of the two conversions.
INLINE f32 as_f16(f32 x) {
    u32 bits = f32_to_bits(x), exponent = bits & 0x7f800000;
    exponent = exponent < 0x47800000 ? exponent : 0x47800000;
    f32 power = f32_from_bits((exponent > 0x38800000 ? exponent : 0x38800000) + (13 << 23));
    f32 size = (f32_from_bits(bits & 0x7fffffff) + power - power) * 0x1p112f * 0x1p-112f;
    return f32_from_bits(f32_to_bits(size) | (bits & 0x80000000));
}

INLINE f32 choose(int condition, f32 x, f32 y) {
    // On bits, so that a compiler cannot turn it into a branch and copy the code that follows.
    u32 mask = -(u32)condition;
    return f32_from_bits((f32_to_bits(x) & mask) | (f32_to_bits(y) & ~mask));
}

INLINE f32 exp2_f32(f32 x) {
    // A masked score gives zero without underflowing, which some processors do slowly.
    f32 y = choose(x < -151, 0, choose(x > 129, 129, x)), shifted = y + 12582912.0f;
    return choose(x < -151, 0, scaled(exp2_near_zero(y - (shifted - 12582912.0f)), shifted));
}

INLINE f32 exp_f32(f32 x) {
    f32 y = choose(x < -105, 0, choose(x > 89, 89, x));
    f32 shifted = y * 1.442695f + 12582912.0f, whole = shifted - 12582912.0f;
    f32 r = y - whole * 0.693359375f + whole * 2.1219444e-4f;  // the first product is exact
    f32 p = (0.0013814558f * r + 0.008368736f) * r + 0.04166839f;
    p = (((p * r + 0.16666521f) * r + 0.49999994f) * r + 1) * r + 1;
    return choose(x < -105, 0, scaled(p, shifted));
}

INLINE f32 log_f32(f32 x) {
    int tiny = x < 0x1p-126f;
    i32 above = f32_to_bits(x * choose(tiny, 0x1p23f, 1)) - 0x3f3504f3;  // the root of one half
    f32 exponent = (above >> 23) - choose(tiny, 23, 0);
    f32 r = f32_from_bits((above & 0x7fffff) + 0x3f3504f3) - 1;
    f32 p = ((0.08734751f * r - 0.14307483f) * r + 0.14917989f) * r - 0.16570514f;
    p = (((p * r + 0.19962071f) * r - 0.25001755f) * r + 0.3333395f) * r - 0.4999999f;
    f32 result = p * r * r - exponent * 2.1219444e-4f + r + exponent * 0.693359375f;
    f32 outside = choose(x == 0, -__builtin_inff(), __builtin_nanf(""));
    return choose(x > 0, choose(x == __builtin_inff(), x, result), outside);
}

// For a result that is neither subnormal nor infinite.
INLINE f32 exp2_moderate(f32 x) {
    f32 shifted = x + 12582912.0f;
    return exp2_near_zero(x - (shifted - 12582912.0f)) * power_of_two(f32_to_bits(shifted));
}

INLINE f32 tanh_f32(f32 x) {
    f32 size = abs_f32(x), s = x * x;
    f32 p = ((-0.0057049906f * s + 0.02063909f) * s - 0.053739715f) * s + 0.13331442f;
    f32 near = (p * s - 0.3333328f) * s * size + size;
    f32 far = 1 - 2 / (exp2_moderate(choose(size > 10, 10, size) * 2.88539f) + 1);
    return __builtin_copysignf(choose(size < 0.625f, near, far), x);
}

INLINE f32 erf_f32(f32 x) {
    f32 size = abs_f32(x), s = x * x, t = choose(size > 4, 4, size) - 1;
    f32 p = ((7.8540266e-05f * s - 0.0008010248f) * s + 0.0051883347f) * s - 0.026853817f;
    f32 near = (((p * s + 0.112835854f) * s - 0.37612626f) * s + 0.12837917f) * size + size;
    f32 q = ((0.0002361572f * t - 0.0025244043f) * t + 0.014134331f) * t - 0.05980167f;
    f32 far = 1 - exp2_moderate(((q * t - 1.2163782f) * t - 3.807223f) * t - 2.6684167f);
    return __builtin_copysignf(choose(size < 1, near, far), x);
}

// sin(x + 2 pi turns). Each piece of 1 / (2 pi) has 29 bits, so its product with x is exact.
INLINE f32 sine(f32 x, f64 turns) {
    const f64 pieces[] = {
        0x145f306dp-31, 0x19391054p-60, 0x14fe13abp-89, 0x1d1f534dp-118,
        0x1b81b6c5p-147, 0x5664f10p-176, 0x1c820ff2p-205,
    };
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) {
        turns += x * pieces[i] - round_f64(x * pieces[i]);
        turns -= round_f64(turns);
    }
    f64 halves = round_f64(2 * turns), sign = 1 - 2 * abs_f64(halves);
    f64 r = (2 * turns - halves) * sign * 3.141592653589793, s = r * r;
    f64 p = ((s * (1.0 / 6227020800) - 1.0 / 39916800) * s + 1.0 / 362880) * s - 1.0 / 5040;
    return ((p * s + 1.0 / 120) * s - 1.0 / 6) * s * r + r;
}

INLINE f32 sin_f32(f32 x) { return choose(x == 0, x, sine(x, 0)); }

INLINE f32 cos_f32(f32 x) { return sine(x, 0.25); }
