// Sums of matrix products. Frozen weights are read where they lie: BLAS would pack them again on every call.
#include "tiles.h"

#define STEPS 384  // A tile of x stays in the first-level cache, and a band of panels in the second.
#define BAND (4 * PANEL)
#define ROWS 384
#define FEW_ROWS 64

i64 panel_columns(void) { return PANEL; }
i64 operand_size(void) { return sizeof(operand); }

// torch's BLAS is as quick as this for many rows, but it takes its quickest path only on Intel's processors.
i64 outruns_blas(void) {
#ifdef __AVX2__
    return !__builtin_cpu_is("intel");
#else
    return 0;
#endif
}

// PAIRS is bfloat16, [columns / PANEL, depth / 2, PANEL, 2]. The next two are `real`, in lines `stride` apart.
enum { PAIRS, BY_ROWS, BY_COLUMNS, CODED_ROWS, CODED_COLUMNS };

// x @ weights, for a part of the result. `x` points at the row for `top`.
typedef struct {
    const operand *x;
    i64 x_stride, top, bottom;
    const void *weights;
    i64 form, stride, depth, left, right;
} Term;

typedef struct {
    char *data;
    i64 size, adds, rows, columns;
    const float *bias;
} Result;

static void widen_pairs(word *held, const word *pairs, i64 stride, i64 depth, i64 columns) {
    for (i64 panel = 0; panel * PANEL < columns; panel++)
        for (i64 k = 0; k < depth; k += 2) {
            const words *from = (const words *)(pairs + panel * stride + k / 2 * PANEL);
            words *to = (words *)(held + (panel * depth + k) * PANEL);
            to[0] = from[0] << 16, to[1] = from[1] << 16;
            if (k + 1 < depth) to[2] = from[0] & 0xFFFF0000, to[3] = from[1] & 0xFFFF0000;
        }
}

static void pack_codes(word *held, const Term *term, i64 k, i64 depth, i64 first, i64 columns) {
    real lines[PANEL * STEPS * PER_WORD] ALIGNED;
    for (i64 at = 0; at < columns; at += PANEL, held += steps_of(depth) * PANEL) {
        i64 count = least(PANEL, columns - at);
        if (term->form == CODED_ROWS) {
            widen_block(lines, sizeof(real), term->weights, k, depth, first + at, count);
            pack_rows(held, (Lines){lines, sizeof(real), count}, depth, count);
        } else {
            widen_block(lines, sizeof(real), term->weights, first + at, count, k, depth);
            pack_columns(held, (Lines){lines, sizeof(real), depth}, depth, count);
        }
    }
}

// Adds a term to the sums of one patch. Its weights are taken from their column `first`.
static void add_term(float *sums, const Term *term, const operand *x, i64 rows, i64 first, i64 columns) {
    word held[STEPS * BAND] ALIGNED;
    i64 slices = (steps_of(term->depth) + STEPS - 1) / STEPS;
    for (i64 k = 0; k < term->depth;) {
        i64 depth = least(term->depth - k, rounded_up((term->depth + slices - 1) / slices, LANES));
        Block block = {sums, BAND + PANEL, 1, x + k, term->x_stride, PER_WORD, held, steps_of(depth) * PANEL};
        const real *weights = term->weights;
        if (term->form == BY_ROWS)
            pack_rows(held, (Lines){weights + k * term->stride + first, sizeof(real), term->stride}, depth, columns);
        else if (term->form == BY_COLUMNS)
            pack_columns(held, (Lines){weights + first * term->stride + k, sizeof(real), term->stride}, depth, columns);
        else if (term->form != PAIRS)
            pack_codes(held, term, k, depth, first, columns);
        else {
            i64 stride = (term->depth + 1) / 2 * PANEL;
            const word *band = (const word *)term->weights + first / PANEL * stride, *own = band + k / 2 * PANEL;
            if (PER_WORD == 1 && rows > FEW_ROWS)
                widen_pairs(held, own, stride, depth, columns);
            else {
                block.panels = own, block.panel_stride = stride, block.pairs = 1;
                block.next = k + depth < term->depth ? own + depth / 2 * PANEL : band + BAND / PANEL * stride;
            }
        }
        multiply_block(block, rows, columns, depth);
        k += depth;
    }
}

static void make_patch(const Result *y, const Term *terms, i64 count, i64 top, i64 bottom, i64 left, i64 right) {
    float sums[ROWS][BAND + PANEL] ALIGNED;  // A term that starts inside a panel adds zeros past the band's end.
    char *corner = y->data + (top * y->columns + left) * y->size;
    for (i64 row = 0; row < bottom - top; row++) {
        for (i64 i = 0; i < BAND + PANEL; i += WIDE) *(wide *)(sums[row] + i) = (wide){0};
        if (y->adds)
            convert(sums[row], 4, corner + row * y->columns * y->size, y->size, right - left);
        else if (y->bias)
            convert(sums[row], 4, y->bias + left, 4, right - left);
    }
    for (const Term *term = terms; term < terms + count; term++) {
        i64 row = most(top, term->top), rows = least(bottom, term->bottom) - row;
        i64 column = most(left, term->left), columns = least(right, term->right) - column;
        const operand *x = term->x + (row - term->top) * term->x_stride;
        if (rows > 0 && columns > 0) add_term(sums[row - top] + column - left, term, x, rows, column - term->left, columns);
    }
    for (i64 row = 0; row < bottom - top; row++)
        convert(corner + row * y->columns * y->size, y->size, sums[row], 4, right - left);
}

// The sum of the terms, in their order, rounded once. One in PAIRS starts at column 0.
void product(const Result *y, const Term *terms, i64 count, i64 threads) {
    i64 panels = (y->columns + PANEL - 1) / PANEL, blocks = (y->rows + ROWS - 1) / ROWS, work = 0;
    for (i64 i = 0; i < count; i++) work += terms[i].depth * (terms[i].right - terms[i].left) * (HEIGHT + y->rows);
    // Threads share out the columns, so that each weight is read once, unless there are too few of them.
    i64 shares = panels < 2 * threads ? 1 : threads;
    if (shares == 1) blocks = rounded_up(blocks, threads);
    i64 tall = least(ROWS, rounded_up((y->rows + blocks - 1) / most(blocks, 1), HEIGHT));
#pragma omp parallel for collapse(2) schedule(dynamic) if (work > 16 * WORTH_THREADS)
    for (i64 block = 0; block < blocks; block++)
        for (i64 share = 0; share < shares; share++) {
            i64 top = block * tall, end = least(y->columns, panels * (share + 1) / shares * PANEL);
            for (i64 left = panels * share / shares * PANEL; left < end && top < y->rows; left += BAND)
                make_patch(y, terms, count, top, least(top + tall, y->rows), left, least(left + BAND, end));
        }
}

// One slab of a running softmax for each row: `totals` and `moments` are sums of e and of e * log(e), where
// e = exp(logit - peak). It writes each e, and scales `sums` down as the peak rises.
void fold_logits(operand *weights, float *peaks, float *totals, float *moments, float *sums, const float *logits,
                 const float *scales, i64 rows, i64 columns, i64 width) {
#pragma omp parallel for if (rows * columns > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        float own[columns], before = peaks[row], peak = before, total = 0, moment = 0, scale = scales[row];
#pragma omp simd reduction(max : peak)
        for (i64 i = 0; i < columns; i++) own[i] = logits[row * columns + i] * scale, peak = own[i] > peak ? own[i] : peak;
#pragma omp simd reduction(+ : total, moment)
        for (i64 i = 0; i < columns; i++) {
            float below = own[i] - peak;
            own[i] = exponential(below), total += own[i], moment += own[i] * below;
        }
        convert(weights + row * columns, sizeof(operand), own, 4, columns);
        float decay = expf(before - peak);
        moments[row] = decay * moments[row] + decay * (before - peak) * totals[row] + moment;
        peaks[row] = peak, totals[row] = decay * totals[row] + total;
        for (i64 i = 0; sums && peak > before && i < width; i++) sums[row * width + i] *= decay;
    }
}
