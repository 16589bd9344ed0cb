// How many of the least `count` keys of two sorted runs are in the first.
INLINE int taken_from_first(const i64 *first, int firsts, const i64 *second, int seconds, int count) {
    int low = count > seconds ? count - seconds : 0, high = count < firsts ? count : firsts;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (first[middle] <= second[count - 1 - middle]) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The same from a whole warp, which tries 32 places at once, since each try waits for memory.
INLINE int taken_by_warp(const i64 *first, int firsts, const i64 *second, int seconds, int count) {
    int low = count > seconds ? count - seconds : 0, high = count < firsts ? count : firsts;
    while (low < high) {
        int gap = (high - low - 1) / 32 + 1, left = high - low, offset = threadIdx.x % 32 * gap;
        bool less = offset < left && first[low + offset] <= second[count - 1 - low - offset];
        int passed = __popc(__ballot_sync(~0u, less));
        if (!passed) break;
        if (passed * gap < left) high = low + passed * gap;
        low += (passed - 1) * gap + 1;
    }
    return low;
}

// The least `count` keys of two sorted runs, in order.
INLINE void merge_runs(const i64 *first, i64 firsts, const i64 *second, i64 seconds, i64 *to, i64 count) {
    i64 i = 0, j = 0, k = 0;
    for (; k < count && i < firsts && j < seconds; k++) {
        i64 left = first[i], right = second[j], later = right < left;
        to[k] = later ? right : left;
        i += 1 - later, j += later;
    }
    for (; k < count; k++) to[k] = i < firsts ? first[i++] : second[j++];
}

// Leaves `keys` sorted in `to`. Both it and `spare` are overwritten on the way.
INLINE void sort_run(i64 *keys, i64 *spare, i64 *to, i64 count) {
    for (i64 run = 1;; run *= 2) {
        i64 *merged = 2 * run >= count ? to : spare;
        for (i64 at = 0; at < count; at += 2 * run) {
            i64 both = count - at < 2 * run ? count - at : 2 * run, firsts = both < run ? both : run;
            merge_runs(keys + at, firsts, keys + at + firsts, both - firsts, merged + at, both);
        }
        if (merged == to) return;
        spare = keys, keys = merged;
    }
}

// Batcher's network of odd-even merges, which needs no index that is not a constant.
template <int N> INLINE void sort_registers(i64 (&keys)[N]) {
#pragma unroll
    for (int level = 0; 1 << level < N; level++)
#pragma unroll
        for (int bit = level; bit >= 0; bit--)
#pragma unroll
            for (int i = 0; i < N; i++) {
                int j = i + (1 << bit);
                if (j < N && i >> level + 1 == j >> level + 1 && (i >> bit & 1) == (bit < level)) {
                    i64 left = keys[i], right = keys[j];
                    keys[i] = right < left ? right : left, keys[j] = right < left ? left : right;
                }
            }
}

// The N keys after the least `skipped` of two sorted runs that lie end to end. It may read one more.
template <int N> INLINE void merge_registers(const i64 *runs, int middle, int end, int skipped, i64 (&keys)[N]) {
    int i = taken_from_first(runs, middle, runs + middle, end - middle, skipped), j = middle + skipped - i;
    i64 left = runs[i], right = runs[j];
#pragma unroll
    for (int k = 0; k < N; k++) {
        bool later = j < end && (i >= middle || right < left);
        keys[k] = later ? right : left;
        i64 next = runs[later ? ++j : ++i];
        left = later ? left : next, right = later ? next : right;
    }
}
