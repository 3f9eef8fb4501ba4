// Portable C: the compiler maps the vector type to the machine that it runs on. OpenMP is torch's own runtime.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t i64;
typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));
#define LANES 8
#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define WORTH_THREADS 16384
#ifdef __clang__
#define PICK(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif

// `real` is how the model stores its numbers. Whatever that is, the arithmetic is float32 and rounds once.
#ifdef BFLOAT16
typedef uint16_t real;

INLINE float get(real stored) {
    uint32_t bits = (uint32_t)stored << 16;
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE real put(float x) {  // To the nearest, and ties to even.
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
#define get(stored) (stored)
#define put(x) (x)
#endif

// exp(x) to about one unit in the last place, in a form that vectorises: 2^n times a polynomial of the remainder.
INLINE float exponential(float x) {
    // Held to 64 either way, far from the subnormal numbers that cost Intel's processors a hundred cycles each. It is
    // done on the bits: given a comparison, the compiler works out the caller's next steps for both results.
    uint32_t bits, size;
    memcpy(&bits, &x, 4);
    size = bits & 0x7FFFFFFF;
    uint32_t nan = -(size > 0x7F800000) & 0x7FC00000;
    bits = (bits & 0x80000000) | (size < 0x42800000 ? size : 0x42800000) | nan;
    memcpy(&x, &bits, 4);
    float shifted = x * 1.44269504f + 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    float n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    memcpy(&n, &bits, 4);
    return n * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail))));
}

INLINE float lane_sum(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
