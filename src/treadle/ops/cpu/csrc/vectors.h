// Numbers and vectors in portable C. The compiler maps the vector types to the machine that it builds for.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
// For arithmetic that sampler and learner must round alike. Two copies might fuse different multiplies and adds.
#define ONE_COPY __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

typedef int64_t i64;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divided_up(i64 count, i64 unit) { return (count + unit - 1) / unit; }
INLINE i64 rounded_up(i64 count, i64 unit) { return divided_up(count, unit) * unit; }
INLINE float larger(float a, float b) { return a > b ? a : b; }

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

// `real` is how the model stores its numbers. Whatever that is, the arithmetic is float32 and rounds once.
#ifdef BFLOAT16
typedef uint16_t real;

INLINE float get(real stored) { return float_of((uint32_t)stored << 16); }

// To the nearest, and ties to even.
INLINE real put(float x) {
    uint32_t bits = bits_of(x);
    uint32_t nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : nearest;
}
#else
typedef float real;

INLINE float get(real stored) { return stored; }
INLINE real put(float x) { return x; }
#endif

// exp(x) to about one unit in the last place, in a form that vectorises: 2^n times a polynomial of the remainder.
INLINE float exponential(float x) {
    // Held to 64 either way, far from the subnormal numbers that cost Intel's processors a hundred cycles each. It is
    // done on the bits: given a comparison, the compiler works out the caller's next steps for both results.
    uint32_t sign = bits_of(x) & 0x80000000;
    uint32_t size = bits_of(x) & 0x7FFFFFFF;
    uint32_t nan = -(size > 0x7F800000) & 0x7FC00000;
    x = float_of(sign | (size < 0x42800000 ? size : 0x42800000) | nan);
    float shifted = x * 1.44269504f + 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    float n = shifted - 12582912.f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float power = float_of((bits_of(shifted) + 127) << 23);
    return power * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail))));
}

// Eight floats on every processor.
#define LANES 8
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(vec *)(pointer))

INLINE float lane_sum(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// A softmax sums its weights in this many lanes, so that zeros after the last of them change nothing.
#define RUN 32

INLINE float run_sum(const float *run) { return lane_sum((AT(run) + AT(run + 8)) + (AT(run + 16) + AT(run + 24))); }

INLINE float run_peak(float *run) {
    for (int i = 0; i < LANES; i++) run[i] = larger(larger(run[i], run[i + 8]), larger(run[i + 16], run[i + 24]));
    for (int i = 0; i < 4; i++) run[i] = larger(run[i], run[i + 4]);
    return larger(larger(run[0], run[1]), larger(run[2], run[3]));
}

// The processor's own vectors.
#if defined(__AVX512F__)
#define WIDE 16
#elif defined(__aarch64__)
#define WIDE 4
#else
#define WIDE 8
#endif
typedef float wide __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * WIDE), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * WIDE)));
typedef uint16_t halves __attribute__((vector_size(2 * WIDE), aligned(2), may_alias));

#if defined(BFLOAT16) && (defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC))
#define NATIVE_BFLOAT16 1
#else
#define NATIVE_BFLOAT16 0
#endif

INLINE words widened(halves x) {
#if defined(__AVX512F__)
    return (words)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
    return (words)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(__aarch64__)
    return (words)vmovl_u16((uint16x4_t)x);
#else
    return __builtin_convertvector(x, words);
#endif
}

// The nearest bfloat16 numbers, in the low half of each word.
INLINE words nearest_bfloat16(wide x) {
    words bits = (words)x;
    words nan = (words)(x != x);
    words nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return (nearest & ~nan) | (0x7FC0 & nan);
}

INLINE halves narrowed(wide x) {
#if NATIVE_BFLOAT16 && defined(__aarch64__)
    return (halves)vreinterpret_u16_bf16(vcvt_bf16_f32((float32x4_t)x));
#elif NATIVE_BFLOAT16
    return (halves)_mm512_cvtneps_pbh(x);
#else
    return __builtin_convertvector(nearest_bfloat16(x), halves);
#endif
}

// Up to WIDE numbers of `size` bytes as float32, followed by zeros.
INLINE wide read_wide(const void *from, i64 size, i64 count) {
    words some;
    if (count < WIDE) {
        some = (words){0};
        from = memcpy(&some, from, most(count, 0) * size);
    }
    return size == 4 ? *(const wide *)from : (wide)(widened(*(const halves *)from) << 16);
}

INLINE void write_wide(void *to, wide x, i64 size, i64 count) {
    wide some;
    void *whole = count < WIDE ? &some : to;
    if (size == 2)
        *(halves *)whole = narrowed(x);
    else
        *(wide *)whole = x;
    if (count < WIDE) memcpy(to, &some, count * size);
}

INLINE void convert(void *to, i64 to_size, const void *from, i64 from_size, i64 count) {
    const char *in = from;
    char *out = to;
    for (; count >= WIDE; count -= WIDE, in += WIDE * from_size, out += WIDE * to_size)
        write_wide(out, read_wide(in, from_size, WIDE), to_size, WIDE);
    if (count) write_wide(out, read_wide(in, from_size, count), to_size, count);
}

// Interleaves the halves of two vectors that start at lane `at`.
#define ZIP_2(at) at, WIDE + at, at + 1, WIDE + at + 1
#define ZIP_4(at) ZIP_2(at), ZIP_2(at + 2)
#if WIDE == 16
#define ZIP(a, b, at) SHUFFLE(a, b, ZIP_4(at), ZIP_4(at + 4))
#elif WIDE == 4
#define ZIP(a, b, at) SHUFFLE(a, b, ZIP_2(at))
#endif

#if WIDE == 8
// AVX2 shuffles quickly only within each half of a vector, so the halves change places last.
INLINE void transpose(words *square) {
    words pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = SHUFFLE(square[i], square[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(square[i], square[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        quads[2 * i] = SHUFFLE(pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[2 * i + 1] = SHUFFLE(pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        square[i] = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        square[i + 4] = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}
#else
INLINE void transpose(words *square) {
    UNROLLED
    for (int round = 1; round < WIDE; round *= 2) {
        words zipped[WIDE];
        UNROLLED
        for (int i = 0; i < WIDE / 2; i++) {
            zipped[2 * i] = ZIP(square[i], square[i + WIDE / 2], 0);
            zipped[2 * i + 1] = ZIP(square[i], square[i + WIDE / 2], WIDE / 2);
        }
        UNROLLED
        for (int i = 0; i < WIDE; i++) square[i] = zipped[i];
    }
}
#endif
