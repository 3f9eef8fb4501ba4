// The core of every matrix product. A sum runs in order along the depth, so no row's result depends on another row.
#include "vectors.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
#define WIDE 16
#define HEIGHT 8
#define ZIP(a, b, at) PICK(indices, a, b, ZIPPED(at), ZIPPED(at + 4))
#else
#define WIDE 8
#define HEIGHT 6
#define ZIP(a, b, at) PICK(indices, a, b, ZIPPED(at))
#endif
#define ZIPPED(i) i, WIDE + i, i + 1, WIDE + i + 1, i + 2, WIDE + i + 2, i + 3, WIDE + i + 3
#define PANEL (2 * WIDE)

// One instruction multiplies a word of 32 bits in each lane: two bfloat16 numbers if it can, or else one float32.
#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define PER_WORD 2
typedef uint16_t operand;
#else
#define PER_WORD 1
typedef float operand;
#endif

typedef uint32_t word __attribute__((aligned(2), may_alias));
typedef float wide __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * WIDE), aligned(2), may_alias));
typedef int32_t indices __attribute__((vector_size(4 * WIDE)));
typedef uint16_t halves __attribute__((vector_size(2 * WIDE), aligned(2), may_alias));
#define ALIGNED __attribute__((aligned(64)))

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 rounded_up(i64 count, i64 unit) { return (count + unit - 1) / unit * unit; }
INLINE i64 steps_of(i64 depth) { return (depth + PER_WORD - 1) / PER_WORD; }

// Up to WIDE numbers of `size` bytes as float32, followed by zeros.
INLINE wide read_wide(const void *from, i64 size, i64 count) {
    words some = {0};
    if (count < WIDE) from = memcpy(&some, from, most(count, 0) * size);
    if (size == 4) return *(const wide *)from;
#ifdef __AVX512F__
    return (wide)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
#elif defined(__AVX2__)
    return (wide)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
#else
    return (wide)(__builtin_convertvector(*(const halves *)from, words) << 16);
#endif
}

INLINE void write_wide(void *to, wide x, i64 size, i64 count) {
    union { wide floats; halves narrow; } out = {x};
#if PER_WORD == 2
    if (size == 2) out.narrow = (halves)_mm512_cvtneps_pbh(x);
#else
    words bits = (words)x, nan = (words)(x != x), nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if (size == 2) out.narrow = __builtin_convertvector((nearest & ~nan) | (0x7FC0 & nan), halves);
#endif
    if (count < WIDE)
        memcpy(to, &out, count * size);
    else if (size == 2)
        *(halves *)to = out.narrow;
    else
        *(wide *)to = x;
}

INLINE void convert(void *to, i64 to_size, const void *from, i64 from_size, i64 count) {
    for (i64 i = 0; i < count; i += WIDE) {
        wide x = read_wide((const char *)from + i * from_size, from_size, count - i);
        write_wide((char *)to + i * to_size, x, to_size, count - i);
    }
}

// Numbers of `size` bytes in lines that lie `stride` numbers apart. An `index` picks some of the lines.
typedef struct {
    const void *data;
    i64 size, stride;
    const i64 *index;
} Lines;

// Both write panels, [columns / PANEL, steps, PANEL] in words, filled up with zeros.
void pack_rows(word *panels, Lines rows, i64 depth, i64 columns);
void pack_columns(word *panels, Lines columns_of, i64 depth, i64 columns);

// Quantised weights, as `Codes` has them. Scales are bfloat16 if they are `narrow`, and a group is a multiple of LANES.
typedef struct {
    const uint8_t *codes, *zeros;
    const void *scales;
    const float *table;
    i64 bits, group, narrow, counts, inputs;
} Coded;

// Writes [rows, count] numbers of `size` bytes. `first` and `count` are multiples of LANES.
void widen_block(void *to, i64 size, const Coded *weights, i64 top, i64 rows, i64 first, i64 count);

// sums[rows, columns rounded up to PANEL] = x @ panels, or with `adds`, +=.
typedef struct {
    float *sums;
    i64 sums_stride, adds;
    const operand *x;
    i64 x_stride, x_step;
    const word *panels;
    i64 panel_stride;
    i64 pairs;         // The panels hold pairs of bfloat16, although a word is one float32.
    const word *next;  // Panels of the same shape, to be fetched meanwhile.
} Block;

void multiply_block(Block block, i64 rows, i64 columns, i64 depth);
