// A product is cut into patches, one for a thread at a time. A patch's weights are sliced along the depth, and as
// many slices as the second-level cache holds make a stage. Each strip of rows then goes through the whole stage.
#include "products.h"

#include "codes.h"
#include "threads.h"

#define BAND 96      // The most columns in a patch.
#define ROWS 1344    // The most rows. Its weights are packed once for all of them.
#define STEPS 640    // The most words of depth in a slice.
#define SLICES 8     // The most slices in a stage.
#define FEW_ROWS 64  // Up to here, fetching the weights from memory takes as long as multiplying by them.
#define HELD ((STEPS + 64) * BAND)
#define SUMS_STRIDE (BAND + PANEL)  // A factor that starts inside a panel adds zeros past the band's end.

i64 panel_columns(void) { return PANEL; }
i64 operand_size(void) { return sizeof(operand); }

// Apple's BLAS has a matrix unit to use. Without vector instructions, any BLAS is quicker.
i64 rivals_blas(void) {
#if defined(__AVX2__) || (defined(__aarch64__) && !defined(__APPLE__))
    return 1;
#else
    return 0;
#endif
}

typedef struct {
    word held[HELD];
    float sums[ROWS * SUMS_STRIDE];
} Scratch;

static Scratch *own_scratch(void) {
    static _Thread_local char room[sizeof(Scratch) + 64];  // Not every loader aligns a thread's variables.
    return (Scratch *)rounded_up((uintptr_t)room, 64);
}

// Part of a factor's depth, in panels, for the rows and columns of a patch that it reaches.
typedef struct {
    Block block;
    i64 top, bottom;  // The rows of the result.
    i64 left;         // Its first column, counted from the patch's.
    i64 columns, depth;
    const operand *x;
    const char *next;  // The same slice of the next patch's weights, if that is worth fetching.
    i64 next_bytes;    // How much of it each strip fetches.
} Slice;

// The part of the result that one thread makes at a time.
typedef struct {
    const Product *product;
    i64 top, bottom, left, right;
    Scratch *scratch;
    i64 stages_done;
    i64 count;  // The slices in the current stage.
    i64 held;   // The words of scratch that they take.
    Slice slices[SLICES];
} Patch;

// Turns panels of bfloat16 pairs into panels of float32.
static void widen_pairs(word *held, const word *pairs, i64 stride, i64 depth, i64 columns) {
    for (i64 panel = 0; panel * PANEL < columns; panel++)
        for (i64 k = 0; k < depth; k += 2) {
            const words *from = (const words *)(pairs + panel * stride + k / 2 * PANEL);
            words *to = (words *)(held + (panel * depth + k) * PANEL);
            __builtin_prefetch(from + 32 * ACROSS);
            for (int i = 0; i < ACROSS; i++) to[i] = from[i] << 16;
            if (k + 1 == depth) break;
            for (int i = 0; i < ACROSS; i++) to[ACROSS + i] = from[i] & 0xFFFF0000;
        }
}

// Writes `depth` steps from `k` of a factor's columns from `first`, as panels.
static void pack_slice(word *held, const Factor *factor, i64 k, i64 depth, i64 first, i64 columns) {
    const real *weights = factor->weights;
    i64 stride = factor->stride;
    if (factor->form == BY_ROWS)
        pack_rows(held, steps_of(depth), (Lines){weights + k * stride + first, sizeof(real), stride}, depth, columns);
    else if (factor->form == BY_COLUMNS)
        pack_columns(held, (Lines){weights + first * stride + k, sizeof(real), stride}, depth, columns);
    else if (factor->form == CODED_ROWS)
        pack_coded_rows(held, factor->weights, k, depth, first, columns);
    else
        pack_coded_columns(held, factor->weights, first, columns, k, depth);
}

// Panels that begin at another column than a patch does are moved over, one step at a time.
static void shift_panels(word *held, const word *panels, i64 stride, i64 steps, i64 first, i64 columns) {
    for (i64 at = 0; at < rounded_up(columns, PANEL); at++) {
        const word *from = panels + (first + at) / PANEL * stride + (first + at) % PANEL;
        word *to = held + at / PANEL * steps * PANEL + at % PANEL;
        for (i64 step = 0; step < steps; step++) to[step * PANEL] = at < columns ? from[step * PANEL] : 0;
    }
}

// Finds the slice's panels, where they lie if it can. It returns how many words of `held` it took.
static i64 find_panels(Slice *slice, word *held, const Factor *factor, i64 k, i64 first, int few_rows) {
    Block *block = &slice->block;
    i64 steps = steps_of(slice->depth);
    block->panels = held;
    block->panel_stride = steps * PANEL;
    if (factor->form != PAIRS && factor->form != PANELS) {
        pack_slice(held, factor, k, slice->depth, first, slice->columns);
        return steps * rounded_up(slice->columns, PANEL);
    }
    int pairs = factor->form == PAIRS || PER_WORD == 2;
    i64 stride = (pairs ? divided_up(factor->depth, 2) : factor->depth) * PANEL;
    const word *panels = (const word *)factor->weights + (pairs ? k / 2 : k) * PANEL;
    if (first % PANEL) {
        shift_panels(held, panels, stride, steps, first, slice->columns);
    } else if (pairs && PER_WORD == 1 && !few_rows) {
        widen_pairs(held, panels + first / PANEL * stride, stride, slice->depth, slice->columns);
    } else {
        block->panels = panels + first / PANEL * stride;
        block->panel_stride = stride;
        block->pairs = pairs;
    }
    return steps * rounded_up(slice->columns, PANEL);  // Those that stay where they lie fill the cache as much.
}

// Where the next panel's share of the same depth lies. Whole rows of weights follow each other in memory.
static void find_next(Slice *slice, const Factor *factor, i64 k, i64 first) {
    if (factor->form == PAIRS || factor->form == PANELS) {
        slice->next = (const char *)(slice->block.panels + slice->block.panel_stride);
        slice->next_bytes = slice->depth * PANEL * (slice->block.pairs ? 2 : 4);
    } else if (factor->form == BY_COLUMNS) {
        slice->next = (const char *)((const real *)factor->weights + (first + PANEL) * factor->stride + k * PANEL);
        slice->next_bytes = slice->depth * PANEL * sizeof(real);
    } else if (factor->form == CODED_COLUMNS) {
        const Coded *coded = factor->weights;
        slice->next = (const char *)coded->codes + ((first + PANEL) * coded->inputs + k * PANEL) / 8 * coded->bits;
        slice->next_bytes = slice->depth * PANEL / 8 * coded->bits;
    }
    i64 steps = slice->block.pairs ? divided_up(slice->depth, 2) : steps_of(slice->depth);
    slice->next_bytes /= divided_up(slice->bottom - slice->top, HEIGHT);
    slice->block.ahead_step = divided_up(slice->next_bytes, steps);
}

static char *result_at(const Patch *patch, i64 row) {
    const Product *product = patch->product;
    return product->y + (row * product->columns + patch->left) * product->size;
}

// The sums of a strip start as the result, the bias or zeros.
static void begin_strip(float *sums, const Patch *patch, i64 top, i64 height) {
    const Product *product = patch->product;
    i64 columns = patch->right - patch->left;
    for (i64 at = 0; at < columns; at += PANEL)
        for (i64 row = 0; row < height; row++)
            for (int i = 0; i < ACROSS; i++) ((wide *)(sums + row * SUMS_STRIDE + at))[i] = (wide){0};
    for (i64 row = 0; product->adds && row < height; row++)
        convert(sums + row * SUMS_STRIDE, 4, result_at(patch, top + row), product->size, columns);
    for (i64 row = 0; product->bias && row < height; row++)
        convert(sums + row * SUMS_STRIDE, 4, product->bias + patch->left, 4, columns);
}

INLINE void finish_strip(const float *sums, const Patch *patch, i64 top, i64 height, const i64 size) {
    char *result = result_at(patch, top);
    i64 stride = patch->product->columns * size;
    i64 columns = patch->right - patch->left;
    for (i64 row = 0; row < height; row++) convert(result + row * stride, size, sums + row * SUMS_STRIDE, 4, columns);
}

// Adds a slice to the sums of the strip from row `top`, and has it fetch its share of the next patch's weights.
static void add_slice(float *sums, Slice *slice, i64 top, i64 height) {
    Block *block = &slice->block;
    i64 first = most(top, slice->top);
    i64 rows = least(top + height, slice->bottom) - first;
    if (rows <= 0) return;
    block->sums = sums + (first - top) * SUMS_STRIDE + slice->left;
    block->x = slice->x + first * block->x_stride;
    if (slice->next) {
        block->ahead = slice->next;
        slice->next += slice->next_bytes;
    } else {  // Each panel fetches one of the next strip's rows.
        block->ahead = (const char *)(block->x + rows * block->x_stride);
        block->ahead_stride = block->x_stride * sizeof(operand);
        block->ahead_step = sizeof(word);
    }
    multiply_strip(block, rows, slice->columns, slice->depth);
}

// Takes every strip of the patch's rows through the staged slices. The last stage writes the result.
static void run_stage(Patch *patch, int is_last) {
    int is_first = patch->stages_done == 0;
    i64 result_bytes = (patch->right - patch->left) * patch->product->size;
    for (i64 top = patch->top; top < patch->bottom;) {
        i64 height = next_height(patch->bottom - top);
        // With one stage, every strip uses the same sums, which stay in the first-level cache.
        float *sums = patch->scratch->sums + (is_first && is_last ? 0 : (top - patch->top) * SUMS_STRIDE);
        if (is_first) begin_strip(sums, patch, top, height);
        for (i64 row = 0; is_last && row < height; row++)
            for (i64 at = 0; at < result_bytes; at += 64) __builtin_prefetch(result_at(patch, top + row) + at, 1);
        for (i64 i = 0; i < patch->count; i++) add_slice(sums, &patch->slices[i], top, height);
        if (is_last && patch->product->size == 4) finish_strip(sums, patch, top, height, 4);
        if (is_last && patch->product->size == 2) finish_strip(sums, patch, top, height, 2);
        top += height;
    }
    patch->stages_done++;
    patch->count = 0;
    patch->held = 0;
}

// Cuts the part of a factor that reaches the patch into slices, and runs a stage whenever one is full.
static void stage_factor(Patch *patch, const Term *term, const Factor *factor) {
    i64 top = most(patch->top, term->top);
    i64 bottom = least(patch->bottom, term->bottom);
    i64 left = most(patch->left, factor->left);
    i64 columns = least(patch->right, factor->left + factor->columns) - left;
    if (top >= bottom || columns <= 0 || factor->depth == 0) return;
    int few_rows = bottom - top <= FEW_ROWS;
    i64 slices = divided_up(steps_of(factor->depth), STEPS);
    i64 deepest = rounded_up(divided_up(factor->depth, slices), 64);
    for (i64 k = 0; k < factor->depth; k += deepest) {
        i64 depth = least(deepest, factor->depth - k);
        if (patch->count == SLICES || patch->held + steps_of(depth) * rounded_up(columns, PANEL) > HELD)
            run_stage(patch, 0);
        Slice *slice = &patch->slices[patch->count++];
        *slice = (Slice){
            .block = {.sums_stride = SUMS_STRIDE, .adds = 1, .x_stride = term->x_stride, .x_step = PER_WORD},
            .top = top,
            .bottom = bottom,
            .left = left - patch->left,
            .columns = columns,
            .depth = depth,
            .x = term->x + factor->first + k,
        };
        patch->held += find_panels(slice, patch->scratch->held + patch->held, factor, k, left - factor->left, few_rows);
        if (columns <= PANEL) find_next(slice, factor, k, left - factor->left);
    }
}

// How the result is cut into patches: `bands` across its `panels`, each patch `tall` rows high.
typedef struct {
    const Product *product;
    i64 panels, bands, tall;
} Grid;

static void make_patch(const void *arguments, i64 index) {
    const Grid *grid = arguments;
    const Product *product = grid->product;
    i64 band = index % grid->bands;
    Patch patch;  // Its slices are left unset, as clearing them would be a good part of a small patch's time.
    patch.product = product;
    patch.top = index / grid->bands * grid->tall;
    patch.bottom = least(patch.top + grid->tall, product->rows);
    patch.left = grid->panels * band / grid->bands * PANEL;
    patch.right = least(grid->panels * (band + 1) / grid->bands * PANEL, product->columns);
    patch.scratch = own_scratch();
    patch.stages_done = 0;
    patch.count = 0;
    patch.held = 0;
    for (const Term *term = product->terms; term < product->terms + product->count; term++)
        for (i64 i = 0; i < term->factors.count; i++) stage_factor(&patch, term, &term->factors.each[i]);
    run_stage(&patch, 1);
}

void product(const Product *product) {
    if (!product->rows || !product->columns) return;
    const Factor *largest = product->terms->factors.each;
    i64 threads = thread_count();
    i64 panels = divided_up(product->columns, PANEL);
    i64 bands = divided_up(panels, BAND / PANEL);
    i64 blocks = divided_up(product->rows, ROWS);
    // Threads share out the columns, so that each weight is read once, unless there are too few of them.
    if (panels < 2 * threads)
        blocks = rounded_up(blocks, threads);
    else if (product->rows <= FEW_ROWS && largest->form != BY_ROWS && largest->form != CODED_ROWS)
        bands = panels;
    else
        bands = rounded_up(bands, threads);
    i64 tall = divided_up(product->rows, blocks);
    Grid grid = {product, panels, least(bands, panels), tall};
    i64 cost = (tall + HEIGHT) * largest->depth * (panels / grid.bands);  // In vectors of products, more or less.
    parallel_for(make_patch, &grid, divided_up(product->rows, tall) * grid.bands, cost);
}

// Writes all of a factor as PANELS.
typedef struct {
    word *panels;
    const Factor *factor;
} Packing;

void pack(const Packing *a) { pack_slice(a->panels, a->factor, 0, a->factor->depth, 0, a->factor->columns); }
