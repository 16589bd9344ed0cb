#define INLINE static inline __attribute__((always_inline))
#define MATH(name) __builtin_##name
