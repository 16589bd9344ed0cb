INLINE f32 abs_f32(f32 x) { return MATH(fabsf)(x); }

INLINE f32 trunc_f32(f32 x) { return MATH(truncf)(x); }

INLINE f32 floor_f32(f32 x) { return MATH(floorf)(x); }

INLINE f32 round_f32(f32 x) { return MATH(rintf)(x); }

INLINE f32 sqrt_f32(f32 x) { return MATH(sqrtf)(x); }

INLINE f32 exp_f32(f32 x) { return MATH(expf)(x); }

INLINE f32 exp2_f32(f32 x) { return MATH(exp2f)(x); }

INLINE f32 log_f32(f32 x) { return MATH(logf)(x); }

INLINE f32 sin_f32(f32 x) { return MATH(sinf)(x); }

INLINE f32 cos_f32(f32 x) { return MATH(cosf)(x); }

INLINE f32 tanh_f32(f32 x) { return MATH(tanhf)(x); }

INLINE f32 erf_f32(f32 x) { return MATH(erff)(x); }

INLINE f32 pow_f32(f32 x, f32 y) { return MATH(powf)(x, y); }

INLINE f32 mod_f32(f32 x, f32 y) { return MATH(fmodf)(x, y); }

INLINE f64 abs_f64(f64 x) { return MATH(fabs)(x); }

INLINE f64 trunc_f64(f64 x) { return MATH(trunc)(x); }

INLINE f64 floor_f64(f64 x) { return MATH(floor)(x); }

INLINE f64 round_f64(f64 x) { return MATH(rint)(x); }

INLINE f64 sqrt_f64(f64 x) { return MATH(sqrt)(x); }

INLINE f64 exp_f64(f64 x) { return MATH(exp)(x); }

INLINE f64 exp2_f64(f64 x) { return MATH(exp2)(x); }

INLINE f64 log_f64(f64 x) { return MATH(log)(x); }

INLINE f64 sin_f64(f64 x) { return MATH(sin)(x); }

INLINE f64 cos_f64(f64 x) { return MATH(cos)(x); }

INLINE f64 tanh_f64(f64 x) { return MATH(tanh)(x); }

INLINE f64 erf_f64(f64 x) { return MATH(erf)(x); }

INLINE f64 pow_f64(f64 x, f64 y) { return MATH(pow)(x, y); }

INLINE f64 mod_f64(f64 x, f64 y) { return MATH(fmod)(x, y); }
