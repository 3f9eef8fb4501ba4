// The few AVX-512 instructions that the kernels name, in plain C, so that any processor can test that build.
#pragma once
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64))), __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32), aligned(1), may_alias));

#define _mm512_cvtepu16_epi32(x) __builtin_convertvector(x, __m512i)
#define _mm512_set1_epi32(x) ((__m512i){0} + (x))

static inline __m256i _mm512_cvtneps_pbh(__m512 x) {
    __m512i bits = (__m512i)x, nan = (__m512i)(x != x);
    return __builtin_convertvector(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & ~nan) | ((bits >> 16 | 0x40) & nan),
                                   __m256i);
}

static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    sums += (__m512)(a & 0xFFFF0000) * (__m512)(b & 0xFFFF0000);
    return sums + (__m512)(a << 16) * (__m512)(b << 16);
}
