// Calls each kernel on seeded numbers and writes the results to standard output as float32, for two builds to be
// compared. It is one translation unit with the kernels, whose structs are their own.
#include <stdio.h>
#include <stdlib.h>

#include "attention.c"
#define score score_logits
#define weight_of softmax_weight
#include "softmax.c"
#undef score
#include "codes.c"
#include "elementwise.c"
#include "layers.c"
#include "products.c"
#include "recurrent.c"
#include "threads.c"
#include "tiles.c"

static uint32_t next_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return state >> 40;
}

// Numbers from -1 to 1 that bfloat16 holds exactly.
static void *numbers(i64 count, i64 size) {
    char *data = malloc(count * size);
    for (i64 i = 0; i < count; i++) {
        float x = (next_random() % 256) / 128.f - 1;
        convert(data + i * size, size, &x, 4, 1);
    }
    return data;
}

static void *zeros(i64 count) { return calloc(count, 4); }

// A result is its length, and then its numbers.
static void show(const void *data, i64 size, i64 count) {
    float *floats = zeros(count + 1);
    floats[0] = count;
    convert(floats + 1, 4, data, size, count);
    fwrite(floats, 4, count + 1, stdout);
}

static Factor in_pairs(const real *weights, i64 depth, i64 columns) {
    i64 steps = divided_up(depth, 2);
    uint16_t *pairs = zeros(steps * rounded_up(columns, PANEL));
    for (i64 k = 0; k < depth; k++)
        for (i64 j = 0; j < columns; j++)
            pairs[((j / PANEL * steps + k / 2) * PANEL + j % PANEL) * 2 + k % 2] =
                bits_of(get(weights[k * columns + j])) >> 16;
    return (Factor){pairs, PAIRS, 0, 0, depth, 0, columns};
}

static void show_product(Factor factor, i64 rows) {
    i64 columns = factor.left + factor.columns;
    Term term = {numbers(rows * factor.depth, sizeof(operand)), factor.depth, 0, rows, {&factor, 1}};
    for (i64 size = 2; size <= 4; size += 2) {
        Product sum = {zeros(rows * columns), size, 0, rows, columns, numbers(columns, 4), &term, 1};
        product(&sum);
        show(sum.y, size, rows * columns);
    }
}

static void show_products(i64 rows, i64 depth, i64 columns) {
    real *weights = numbers(depth * columns, sizeof(real));
    Factor by_rows = {weights, BY_ROWS, columns, 0, depth, 0, columns};
    word *panels = zeros(depth * rounded_up(columns, PANEL));
    pack(&(Packing){panels, &by_rows});
    show_product(by_rows, rows);
    show_product((Factor){weights, BY_COLUMNS, depth, 0, depth, 0, columns}, rows);
    show_product((Factor){panels, PANELS, 0, 0, depth, 5, columns}, rows);
    show_product(in_pairs(weights, depth, columns), rows);
}

static void show_codes(i64 bits, i64 counts) {
    const i64 rows = 37, inputs = 96, group = 32;
    uint8_t *codes = malloc(rows * inputs);
    for (i64 i = 0; i < rows * inputs; i++) codes[i] = next_random();
    Coded coded = {codes, counts ? codes : NULL, numbers(rows * 3, 2), numbers(256, 4), bits, group, 1, counts, inputs};
    show_product((Factor){&coded, CODED_COLUMNS, 0, 0, inputs, 0, rows}, 7);
    show_product((Factor){&coded, CODED_ROWS, 0, 0, rows, 0, inputs}, 7);
}

static void show_attention(i64 width, i64 window) {
    const i64 tokens = 12, keys = 150, heads = 4, kv_heads = 2;
    i64 slots[150];
    for (i64 i = 0; i < keys; i++) slots[i] = i * 7 % keys;
    Piece pieces[] = {{0, 1, 140, slots}, {1, 1, 40, slots}, {2, 10, 135, slots}};
    Plan plan = {pieces, 3, 2, heads, kv_heads, width, window, 0.5};
    i64 q_size = tokens * heads * width, kv_size = keys * kv_heads * width;
    Attention forward = {zeros(q_size), zeros(tokens * heads), numbers(heads, 4)};
    forward.q = numbers(q_size, sizeof(real));
    forward.keys = numbers(kv_size, sizeof(real));
    forward.values = numbers(kv_size, sizeof(real));
    forward.plan = &plan;
    attention(&forward);
    AttentionBackward backward = {zeros(q_size), zeros(kv_size), zeros(kv_size), zeros(tokens * heads)};
    backward.dy = numbers(q_size, sizeof(real));
    backward.shares = 1;
    backward.forward = forward;
    attention_backward(&backward);
    show(forward.y, sizeof(real), q_size);
    show(backward.d_q, sizeof(real), q_size);
    show(backward.d_keys, 4, kv_size);
    show(backward.d_values, 4, kv_size);
}

static void show_rows(void) {
    const i64 rows = 60, width = 154;
    real *x = numbers(2 * rows * width, sizeof(real));
    real *dy = numbers(rows * width, sizeof(real));
    real *y = zeros(2 * rows * width);
    float *weight = numbers(width, 4);
    for (int backward = 0; backward < 2; backward++) {
        rms_norm(&(RmsNorm){y, backward ? dy : NULL, x, weight, rows, width, 1e-5});
        show(y, sizeof(real), rows * width);
        gated(&(Gated){y, y + rows * width, backward ? dy : NULL, x, x + width, rows, width, 2 * width, 2 * width, 1.6,
                       0.07, 1, 0.9, 1});
        show(y, sizeof(real), 2 * rows * width);
    }
    rope(&(Rope){y, x, dy, x + rows * width, rows, width, 1, width, 1});
    show(y, sizeof(real), rows * width);
    swiglu(&(SwiGlu){y, x, rows, width});
    show(y, sizeof(real), rows * width);
    swiglu_backward(&(SwiGluBackward){y, dy, x, rows, width});
    show(y, sizeof(real), 2 * rows * width);
}

static void show_draws(void) {
    const i64 how[] = {-1, GREEDY, -1};
    const double randomness[] = {0.3, 0.6, 0, 0, 0.95, 0.2};
    const float scales[] = {4, 1, 9};
    i64 tokens[3];
    Softmax softmaxes[3];
    Drawing drawing = {tokens, zeros(3), numbers(3 * 2500, 4), scales, how, randomness, 3, 2500, 2500};
    draw(&drawing);
    score_logits(&(Scoring){softmaxes, NULL, NULL, drawing.logits, scales, tokens, 3, 2500, 2500, 0, 0});
    show(drawing.logprobs, 4, 3);
    for (int row = 0; row < 3; row++) show(&softmaxes[row], 4, 3);
}

static void show_delta(void) {
    const i64 bounds[] = {0, 1, 5}, slots[] = {1, 0};
    DeltaInputs in = {.bounds = bounds, .runs = 2, .heads = 2, .key_heads = 1, .depth = 4, .width = 40};
    in.q = numbers(20, 4);
    in.k = numbers(20, 4);
    in.v = numbers(400, 4);
    in.log_decay = numbers(10, 4);
    in.beta = numbers(10, 4);
    Delta scan = {zeros(400), NULL, numbers(640, 4), slots, in};
    delta(&scan);
    show(scan.y, 4, 400);
}

int main(void) {
    set_thread_count(3);
    for (i64 rows = 1; rows <= 9; rows++) show_products(rows, 21, 35);
    show_products(67, 1301, 101);
    for (int kind = 0; kind < 4; kind++) show_codes(kind % 2 ? 4 : 8, kind / 2);
    show_attention(64, 150);
    show_attention(10, 33);
    show_rows();
    show_draws();
    show_delta();
}
