// A NaN in `x` is kept, and one in `y` may be.
INLINE Floats larger(Floats x, Floats y) {
#ifdef HALF
    __asm__("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
#else
    Words other = (Words)(y > x);
    return (Floats)(((Words)y & other) | ((Words)x & ~other));
#endif
}

// exp(x) for x of at most 0. What would be subnormal is 0, as some processors are slow with those.
INLINE Floats weight_of(Floats x) {
    Floats y = larger(x * 1.442695f, (Floats){0} - 127), shifted = y + (12582912.0f + 127);
    Floats r = y - (shifted - (12582912.0f + 127));
    Floats p = (0.0001535336f * r + 0.0013398875f) * r + 0.009618437f;
    p = (((p * r + 0.055503324f) * r + 0.24022648f) * r + 0.6931472f) * r + 1;
    return p * (Floats)((Words)shifted << 23);
}

// One step of a running softmax, with a query in each lane. The scores of `count` more keys become
// weights, and the sums so far, `total` and `width` rows of `mixed`, fade to suit the new maximum.
INLINE void weigh(Floats *scores, i64 count, Floats *largest, Floats *total, Floats *mixed,
                  i64 width, int vectors) {
    Floats raised[3], fade[3], sum[3];
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) raised[v] = largest[v];
    for (i64 key = 0; key < count; key++)
#pragma GCC unroll 3
        for (int v = 0; v < vectors; v++) raised[v] = larger(raised[v], scores[key * vectors + v]);
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) {
        fade[v] = weight_of(largest[v] - raised[v]);
        largest[v] = raised[v], sum[v] = (Floats){0};
    }
    for (i64 key = 0; key < count; key++)
#pragma GCC unroll 3
        for (int v = 0; v < vectors; v++)
            sum[v] += scores[key * vectors + v] = weight_of(scores[key * vectors + v] - raised[v]);
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) total[v] = total[v] * fade[v] + sum[v];
    for (i64 feature = 0; feature < width; feature++)
#pragma GCC unroll 3
        for (int v = 0; v < vectors; v++) mixed[feature * vectors + v] *= fade[v];
}
