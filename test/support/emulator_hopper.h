// What codegen/hopper/primitives.h has for a GPU. The work is done in emulator_hopper.cpp.

struct alignas(64) TensorMap { Word address, itemsize, sizes[3], strides[2], box[2], unused[7]; };
struct Product {
    float *sums;
    int width, kind, flip_a, flip_b, add;
    Word a, b;
    const unsigned *registers;  // the left operand, if it is not in shared memory
    unsigned rows[2][8];        // and then all of this thread's two rows of it, in pairs
};

#pragma GCC visibility push(default)
extern "C" {
unsigned shared_address(const void *at);
void make_barrier(Word *barrier, int count);
void arrive_expecting(Word *barrier, int bytes);
void await(Word *barrier, unsigned parity);
void meet(int number, int threads);
void pass(int number, int threads);
void fetch_box(char *to, const TensorMap &map, int x, int y, int z, Word *barrier);
void add_box(const TensorMap &map, int x, int y, int z, char *from);
void emulator_finish_boxes();
void emulator_multiply(const Product &product);
void commit_products();
void emulator_finish_products(int left);
}
#pragma GCC visibility pop

#ifndef EMULATOR_RUNTIME

inline void arrive(Word *barrier) { arrive_expecting(barrier, 0); }
inline unsigned multiprocessor() { return 1 + blockIdx.x * 2 / 3; }  // some are shared
inline void publish() {}
inline void prefetch_map(const TensorMap &) {}
constexpr auto stream_box = fetch_box;
template <bool> void finish_boxes() { emulator_finish_boxes(); }
inline void begin_products() {}
template <int left> void finish_products() { emulator_finish_products(left), __syncwarp(); }
template <class T> void pin(T &) {}
template <int> void give_registers() {}
template <int> void take_registers() {}
inline float two_to(float x) { return exp2f(x); }
inline float rough_inverse_root(float x) { return 1 / sqrt((double)emulator_flushed(x)); }
inline float quick_tanh(float x) { return tanhf(x); }

inline void copy_run(char *to, const void *from, bool present) {
    *(uint4 *)to = present ? *(const uint4 *)from : uint4{};
}
inline void arrive_after_copies(Word *barrier) { arrive(barrier); }

template <bool flipped> void store_matrices(char *row, const unsigned *pairs) {
    if ((Word)row % 16) emulator_fault("a misaligned row of a matrix");
    for (int i = 0; i < 8; i++) {
        int down = emulator_lane() / 4, across = emulator_lane() % 4 * 2 + i % 2;
        auto *to = __shfl_sync(~0u, (unsigned short *)row, i / 2 * 8 + (flipped ? across : down));
        to[flipped ? down : across] = pairs[i / 2] >> i % 2 * 16;
    }
}

template <int kind, int flip_a, int flip_b, int N>
void multiply(float (&sums)[N], Word a, Word b, int add) {
    emulator_multiply({sums, 2 * N, kind, flip_a, flip_b, add, a, b});
}

template <int kind, int, int flip_b, int N>
void multiply(float (&sums)[N], const unsigned *a, Word b, int add) {
    Product product = {sums, 2 * N, kind, 0, flip_b, add, 0, b, a};
    for (int i = 0; i < 8; i++) {
        Word both = __shfl_sync(~0u, a[i / 4] | (Word)a[i / 4 + 2] << 32, emulator_lane() / 4 * 4 + i % 4);
        product.rows[i / 4][i % 4] = both, product.rows[i / 4][i % 4 + 4] = both >> 32;
    }
    emulator_multiply(product);
}

#endif
