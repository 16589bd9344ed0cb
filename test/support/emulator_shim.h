// What CUDA C takes for granted, for a host compiler. It includes nothing, so that it compiles
// fast.

struct Index { unsigned x, y, z; };
typedef unsigned long long Word;
enum Exchange { SHUFFLE, BALLOT };

// These are in emulator_runtime.cpp.
#pragma GCC visibility push(default)
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern char emulator_dynamic_shared[];
void __syncthreads();
Word emulator_exchange(Exchange kind, unsigned mask, Word value, int source_lane);
void emulator_fault(const char *reason);
}
#pragma GCC visibility pop

#ifndef EMULATOR_RUNTIME

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static  // blocks run one at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? (void)0 : emulator_fault("a false assumption"))

typedef __SIZE_TYPE__ size_t;
constexpr int warpSize = 32;

#define VECTORS(name, T)                                                                \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                  \
    struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };       \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                          \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short)
VECTORS(ushort, unsigned short) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(longlong, long long) VECTORS(ulonglong, Word) VECTORS(float, float) VECTORS(double, double)
#undef VECTORS

// Threads working together

inline float emulator_flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
inline float rough_inverse(float x) { return emulator_flushed(1 / emulator_flushed(x)); }

inline int emulator_lane() { return threadIdx.x % 32; }
template <class T> T emulator_shuffle(unsigned mask, T value, int source_lane) {
    static_assert(sizeof(T) <= sizeof(Word));
    Word bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emulator_exchange(SHUFFLE, mask, bits, source_lane);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator_shuffle(mask, value, (emulator_lane() & -width) | (source & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    int lane = emulator_lane(), source = lane ^ (flip & 31);
    return emulator_shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
    int lane = emulator_lane();
    return emulator_shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
    int lane = emulator_lane();
    return emulator_shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulator_exchange(BALLOT, mask, vote != 0, 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { emulator_fault("__trap"); }

// Memory. A thread runs until it waits, so every operation is atomic.

template <class T> struct Same { typedef T type; };
#define ATOMIC(name, result)                                         \
    template <class T> T name(T *address, typename Same<T>::type value) { \
        T old = *address;                                            \
        *address = result;                                           \
        return old;                                                  \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMax, old > value ? old : value) ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value) ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC
template <class T>
T atomicCAS(T *address, typename Same<T>::type expected, typename Same<T>::type value) {
    return atomicExch(address, *address == expected ? value : *address);
}
#define LOAD(name) template <class T> T name(const T *address) { return *address; }
LOAD(__ldg) LOAD(__ldca) LOAD(__ldcg) LOAD(__ldcs) LOAD(__ldcv) LOAD(__ldlu)
#undef LOAD
#define STORE(name) template <class T> void name(T *address, T value) { *address = value; }
STORE(__stcg) STORE(__stcs) STORE(__stwb) STORE(__stwt)
#undef STORE

// Bits

#define BITCAST(name, To, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
BITCAST(__float_as_uint, unsigned, float) BITCAST(__uint_as_float, float, unsigned)
BITCAST(__float_as_int, int, float) BITCAST(__int_as_float, float, int)
BITCAST(__double_as_longlong, long long, double) BITCAST(__longlong_as_double, double, long long)
#undef BITCAST
inline unsigned __umulhi(unsigned x, unsigned y) { return (Word)x * y >> 32; }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline Word __umul64hi(Word x, Word y) { return (unsigned __int128)x * y >> 64; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((Word)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((Word)high << 32 | low) >> (shift & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (((Word)high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// Mathematics

#define UNARY(name)                                                 \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                            \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt)
UNARY(cbrt) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh)
UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(fmod) BINARY(fmax) BINARY(fmin) BINARY(copysign) BINARY(atan2) BINARY(hypot)
BINARY(nextafter) BINARY(remainder)
#undef UNARY
#undef BINARY
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class T, class U> auto max(T x, U y) { return x > y || y != y ? x : y; }
template <class T, class U> auto min(T x, U y) { return x < y || y != y ? x : y; }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __tanhf tanhf
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * 0 / y : x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rz(float x) {
    return x != x ? 0 : (int)fmin(fmax((double)x, -2147483648.0), 2147483647.0);
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

// Calling a kernel. Like the driver, this reads each parameter from its place in the slots.

template <int...> struct Positions {};
template <int pointers, class... Parameter, int... position>
void emulator_call(void (*kernel)(Parameter...), Word *slots, Positions<position...>) {
    static_assert((sizeof(Parameter) + ... + 0) == 8 * pointers, "Program.parameters differs");
    int sizes[] = {sizeof(Parameter) / 8 ..., 0}, starts[sizeof...(Parameter) + 1] = {};
    for (int i = 0; i < sizeof...(Parameter); i++) starts[i + 1] = starts[i] + sizes[i];
    kernel(*(Parameter *)(slots + starts[position])...);
}
template <int pointers, class... Parameter>
void emulator_call(void (*kernel)(Parameter...), Word *slots) {
    emulator_call<pointers>(kernel, slots, Positions<__integer_pack(sizeof...(Parameter))...>());
}

// The linker marks where the kernel's library starts, and where its __shared__ variables lie.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];
#define EMULATOR_EXPORT(kernel, pointers)                                               \
    static void emulator_entry(Word *slots) { emulator_call<pointers>(kernel, slots); } \
    extern "C" {                                                                        \
    __attribute__((visibility("default"))) void *emulator_kernel[] = {                  \
        (void *)emulator_entry, __ehdr_start, __bss_start, _end};                       \
    }

#endif
