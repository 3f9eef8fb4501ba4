// Float32 products with frozen weights, which are read where they lie: BLAS would pack them again on every call.
#include "vectors.h"

#ifdef __AVX512F__
#define WIDE 16
#define HEIGHT 8
#else
#define WIDE 8
#define HEIGHT 6
#endif
#define PANEL (2 * WIDE)
#define DEPTH 384  // A tile of x stays in the first-level cache, and a band of widened panels in the second.
#define BAND 4
#define ROWS 512

typedef float wide __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * WIDE), aligned(4), may_alias));
enum { HELD, HALVES, WHOLE };

i64 panel_columns(void) { return PANEL; }

// torch's BLAS is as quick as this for many rows, but it takes its AVX-512 path only on Intel's processors.
i64 outruns_blas(void) {
#ifdef __AVX512F__
    return !__builtin_cpu_is("intel");
#else
    return 0;
#endif
}

typedef struct {
    float *y, *held;
    const float *x;
    const uint32_t *weights, *ahead;
    i64 y_stride, x_stride, weight_stride, depth, adds;
} Tile;

// Some rows times one block of a panel. The first tile widens the block into `held`, and the others read it there.
INLINE void multiply(const Tile t, const int from, const int height) {
    wide sums[HEIGHT][2];
#pragma GCC unroll 8
    for (int row = 0; row < height; row++) {
        sums[row][0] = sums[row][1] = (wide){0};
        __builtin_prefetch(t.y + row * t.y_stride, 1), __builtin_prefetch(t.y + row * t.y_stride + WIDE, 1);
    }
#pragma GCC unroll 4
    for (i64 k = 0; k < t.depth; k++) {
        wide *held = (wide *)(t.held + k * PANEL), left, right;
        const words *stored = (const words *)(t.weights + k * t.weight_stride);
        if (from == HELD)
            left = held[0], right = held[1];
        else if (from == HALVES)
            held[0] = left = (wide)(stored[0] << 16), held[1] = right = (wide)(stored[0] & 0xFFFF0000);
        else
            held[0] = left = (wide)stored[0], held[1] = right = (wide)stored[1];
        if (t.ahead) __builtin_prefetch(t.ahead + k * t.weight_stride, 0, 2);
#pragma GCC unroll 8
        for (int row = 0; row < height; row++) {
            float x = t.x[row * t.x_stride + k];
            sums[row][0] += x * left, sums[row][1] += x * right;
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < height; row++) {
        wide *y = (wide *)(t.y + row * t.y_stride);
        if (t.adds) sums[row][0] += y[0], sums[row][1] += y[1];
        y[0] = sums[row][0], y[1] = sums[row][1];
    }
}

INLINE void multiply_rows(const Tile t, const int from, i64 height) {
    switch (height) {
#define CASE(rows) \
    case rows:     \
        multiply(t, from, rows); \
        break
        CASE(1); CASE(2); CASE(3); CASE(4); CASE(5);
#if HEIGHT > 6
        CASE(6); CASE(7);
#endif
    default:
        multiply(t, from, HEIGHT);
    }
}

// y = x @ weights, where `columns` is a multiple of PANEL. The weights are float32 [depth, columns], or with `halves`
// bfloat16 [panels, depth, WIDE, 2]: each word holds a column of the panel's left half and one of its right.
void product(float *y, const float *x, const uint32_t *weights, i64 halves, i64 rows, i64 columns, i64 depth,
             i64 threads) {
    i64 panels = columns / PANEL, blocks = (rows + ROWS - 1) / ROWS, shares = blocks % threads ? threads : 1;
    i64 tall = ((rows + blocks - 1) / blocks + HEIGHT - 1) / HEIGHT * HEIGHT;
    i64 stride = halves ? WIDE : columns, panel_stride = halves ? depth * WIDE : PANEL;
    // Few rows wait for memory, so they read the weights in their order.
    i64 few = rows <= 8 * HEIGHT, band = few ? 1 : BAND;
    i64 slices = (depth + DEPTH - 1) / DEPTH, slice = (depth + slices - 1) / slices;
#pragma omp parallel for collapse(2) schedule(dynamic) if (columns * depth > WORTH_THREADS)
    for (i64 block = 0; block < blocks; block++)
        for (i64 share = 0; share < shares; share++) {
            float held[BAND * DEPTH * PANEL] __attribute__((aligned(64)));
            i64 top = block * tall, bottom = top + tall < rows ? top + tall : rows;
            i64 first = panels * share / shares, last = panels * (share + 1) / shares;
            for (i64 start = first; start < last; start += band)
                for (i64 k = 0; k < depth; k += slice) {
                    i64 stop = start + band < last ? start + band : last, size = depth - k < slice ? depth - k : slice;
                    i64 next = k + slice < depth ? slice * stride : band * panel_stride - k * stride;
                    for (i64 row = top; row < bottom; row += HEIGHT)
                        for (i64 panel = start; panel < stop; panel++) {
                            const uint32_t *own = weights + panel * panel_stride + k * stride, *ahead = own + next;
                            // Float32 takes two cache lines for each step, so two tiles share the fetching.
                            i64 turn = (row - top) / HEIGHT, fetches = halves ? turn == 0 : turn == 1 || turn == 2;
                            Tile t = {y + row * columns + panel * PANEL, held + (panel - start) * size * PANEL,
                                      x + row * depth + k, own, fetches ? ahead + (turn == 1) * WIDE : 0,
                                      columns, depth, stride, size, k > 0};
                            if (row > top)
                                multiply_rows(t, HELD, bottom - row);
                            else if (halves)
                                multiply_rows(t, HALVES, bottom - row);
                            else
                                multiply_rows(t, WHOLE, bottom - row);
                        }
                }
        }
}
