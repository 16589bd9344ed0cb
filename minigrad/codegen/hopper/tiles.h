#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define MEMBER __device__ __forceinline__
enum Kind { F16, BF16, TF32, E4M3_E4M3, E4M3_E5M2, E5M2_E4M3, E5M2_E5M2 };

INLINE f32 exp2_f32(f32 x) { return two_to(x); }

// Like div_f32, it has no branch.
INLINE f32 sqrt_f32(f32 x) {
    bool tiny = x < 0x1p-100f;
    f32 y = tiny ? x * 0x1p50f : x, inverse = rough_inverse_root(y), first = y * inverse;
    f32 better = fmaf(fmaf(-first, first, y), 0.5f * inverse, first);
    return x + x == x ? (x < 0 ? better : x) : tiny ? better * 0x1p-25f : better;
}

// A place in a ring, and the parity of the times that it has gone round.
template <int stages> struct Ring {
    u32 slot = 0, parity = 0;
    MEMBER void advance() { if (++slot == stages) slot = 0, parity ^= 1; }
};

// Stages that some threads fill, and that some warps take and give back. Each keeps its own place.
template <int stages, int bytes> struct Channel : Ring<stages> {
    char *first;
    u64 *full, *vacant;
    MEMBER Channel(char *room, u64 *barriers) : first(room), full(barriers), vacant(full + stages) {}
    MEMBER void open(int fillers, int takers) {
        EACH(i, stages) make_barrier(full + i, fillers), make_barrier(vacant + i, takers);
    }
    MEMBER char *stage() { return first + this->slot * bytes; }
    MEMBER u64 *arrival() { return full + this->slot; }
    MEMBER char *claim() { return await(vacant + this->slot, this->parity ^ 1), stage(); }
    MEMBER char *receive() { return await(arrival(), this->parity), stage(); }
    MEMBER void release(u32 slot) { if (threadIdx.x % 32 == 0) arrive(vacant + slot); }
    MEMBER void release() { release(this->slot), this->advance(); }
    // An arrival orders only its own thread's loads, so threads that load must each give it back.
    MEMBER void release_loaded() { arrive(vacant + this->slot), this->advance(); }
};

// Gives each of a launch's `count` blocks a different seat, and returns that seat's number.
// A seat's word holds its number in the low half, and how often it was taken in the high half. One
// more word counts blocks, and so tells which launch this is: a seat is free if it was taken once
// for each launch before. A block tries its own multiprocessor's, and then looks for any free one.
// So no block may let the next launch start before it is seated.
INLINE u32 take_seat(u64 *seats, u32 count) {
    constexpr u64 one = 1ull << 32;
    u32 place = multiprocessor() % count;
    u64 word = atomicAdd(seats + place, one);
    u32 launch = atomicAdd(seats + count, 1ull) / count;
    while (word >> 32 != launch) {
        atomicAdd(seats + place, -one), __threadfence();
#pragma unroll 12
        for (u32 i = place + count, own = place; i > own; i--)
            if (((volatile u64 *)seats)[i % count] >> 32 == launch) place = i % count;
        word = atomicAdd(seats + place, one);
    }
    return word;
}

// Too few tiles are spread evenly over the seats. A seat that is left without gets `tiles`.
INLINE u32 first_tile(u32 seat, u32 seats, u32 tiles) {
    u32 busy = min(tiles, seats), own = seat * busy / seats;
    return (seat + 1) * busy / seats > own ? own : tiles;
}

// How the tensor cores name a tile in shared memory, whose lines are 128 bytes and swizzled. Adding
// n moves it by 16 n bytes. Those of a transposed tile go on `across` bytes later.
INLINE u64 tile_at(const char *at, u32 across = 16) {
    return (shared_address(at) >> 4 & 0x3FFF) | (u64)(across >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

// Where a byte of a line is in such a tile.
INLINE u32 swizzled(u32 line, u32 byte) { return line * 128 + (byte ^ line % 8 * 16); }

// A warpgroup zeroes all of a tile but the first `bytes` of its first `kept` lines.
template <int lines, int strips> INLINE void clear_rest(char *tile, int kept, int bytes, int group) {
    if (kept >= lines && bytes >= 128 * strips) return;
#pragma unroll 1
    for (int i = threadIdx.x % 128; i < 8 * lines * strips; i += 128) {
        int line = i / 8 % lines, from = line < kept ? bytes - i / (8 * lines) * 128 - i % 8 * 16 : 0;
        char *pack = tile + swizzled(i / 8, i % 8 * 16);
        if (from <= 0) *(Pack<u32, 4> *)pack = {};
        else for (; from < 16; from++) pack[from] = 0;
    }
    publish();
    meet(4 + group, 128);
}

// As the left operand of another product.
template <Kind kind, int N> INLINE void round_sums(u32 (&pairs)[N], const f32 *sums) {
    EACH(i, N) pairs[i] = round_pair<kind == BF16>(sums[2 * i], sums[2 * i + 1]);
}

// A warp's 16 rows of sums become its part of boxes of floats, which lie `apart` bytes apart.
template <int apart, int N> INLINE void stage_boxes(char *first, const f32 (&sums)[N], f32 scale) {
    int line = threadIdx.x % 32 / 4, byte = threadIdx.x % 4 * 8;
    EACH(i, N / 2) {
        char *to = first + i / 8 * apart + swizzled(line + i % 2 * 8, i / 2 % 4 * 32 + byte);
        *(Pack<f32, 2> *)to = {{sums[2 * i] * scale, sums[2 * i + 1] * scale}};
    }
}

// A warp's 16 rows of sums go to shared memory, rounded to halves. They are rows there too, unless
// they are `flipped`.
template <Kind kind, int columns, bool flipped = false>
INLINE void stage_halves(char *corner, int pitch, const f32 *sums) {
    int lane = threadIdx.x % 32;
    char *row = corner + (flipped ? lane / 16 * 8 + lane % 8 : lane % 16) * pitch;
    row += (flipped ? lane / 8 % 2 : lane / 16) * 16;
    EACH(i, columns / 16) {
        u32 pairs[4];
        round_sums<kind>(pairs, sums + 8 * i);
        store_matrices<flipped>(row + i * (flipped ? 16 * pitch : 32), pairs);
    }
}

template <int columns, bool flipped> INLINE void stage_floats(char *corner, int pitch, const f32 *sums) {
    EACH(i, columns / 2) {
        int row = threadIdx.x % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        *(f32 *)(corner + (flipped ? column * pitch + 4 * row : row * pitch + 4 * column)) = sums[i];
    }
}

// The first `rows` of a warp's go to memory in whole lines, through 16 * 144 bytes of `room`.
template <Kind kind, int columns>
INLINE void store_rows(u16 *to, i64 stride, int rows, char *room, const f32 *sums) {
    EACH(strip, (columns + 63) / 64) {
        constexpr int last = (columns + 15) / 16 * 16 - (columns - 1) / 64 * 64;
        if (64 * strip + 64 < columns) stage_halves<kind, 64>(room, 144, sums + 32 * strip);
        else stage_halves<kind, last>(room, 144, sums + 32 * strip);
        __syncwarp();
        EACH(i, 4) {
            int row = 4 * i + threadIdx.x % 32 / 8, x = threadIdx.x % 8 * 8;
            Pack<u32, 4> pack = *(Pack<u32, 4> *)(room + row * 144 + 2 * x);
            if (row < rows && 64 * strip + x < columns)
                *(Pack<u32, 4> *)(to + row * stride + 64 * strip + x) = pack;
        }
        __syncwarp();
    }
}
