// A sampler's pass over a stack of dense layers, in one call. From Python, the time between kernels would be a quarter
// of a decode step. It calls the kernels that the learner calls, in the same order, so the two round alike.
#include "attention.h"
#include "elementwise.h"
#include "products.h"
#include "threads.h"

// With no LoRA update, `low_width` is 0.
typedef struct {
    i64 inputs, outputs;
    const float *bias;
    Factors weights;
    i64 low_width;
    Factors down, up;
} Linear;

// With no weight, there is no norm.
typedef struct {
    const float *weight;
    i64 width;
    double eps;
} Norm;

typedef struct {
    Norm before_attention, of_queries, of_keys, before_mlp;
    Linear qkv, out, gate_up, down;
} Layer;

// What a layer's attention reads besides its weights.
typedef struct {
    real *keys, *values;
    const real *cosines, *sines;
    const Plan *plan;
} LayerCache;

// `stream` is the residual stream, which is updated where it lies. The other four arrays are room to work in.
typedef struct {
    float *stream;
    real *inputs, *outputs, *queries, *low;
    const i64 *slots;
    const Layer *layers;
    const LayerCache *caches;
    i64 count, tokens, width;
    double residual_scale;
} Pass;

// outputs = linear(inputs). This file is used only where an operand is a `real`.
static void project(const Pass *pass, const Linear *linear) {
    const operand *x = (const operand *)pass->inputs;
    i64 rows = pass->tokens;
    Term to_low = {x, linear->inputs, 0, rows, linear->down};
    Term terms[] = {
        {x, linear->inputs, 0, rows, linear->weights},
        {(const operand *)pass->low, linear->low_width, 0, rows, linear->up},
    };
    product(&(Product){(char *)pass->low, sizeof(real), 0, rows, linear->low_width, NULL, &to_low, 1});
    product(&(Product){(char *)pass->outputs, sizeof(real), 0, rows, linear->outputs, linear->bias, terms, 2});
}

// Adds the last block's outputs to the stream if there was one, and norms that for the next block if there is one.
typedef struct {
    const Pass *pass;
    i64 adds;
    const Norm *norm;
} Junction;

static void join_token(const void *arguments, i64 token) {
    const Junction *a = arguments;
    i64 width = a->pass->width;
    float scale = a->pass->residual_scale;
    float *stream = a->pass->stream + token * width;
    real *outputs = a->pass->outputs + token * width;
    real *inputs = a->pass->inputs + token * width;
    // In a loop of its own, so that it is rounded before the sum, as torch rounds it.
    if (a->adds && scale != 1)
        for (i64 i = 0; i < width; i++) outputs[i] = put(get(outputs[i]) * scale);
    if (a->adds)
        for (i64 i = 0; i < width; i++) stream[i] += get(outputs[i]);
    if (!a->norm) return;
    for (i64 i = 0; i < width; i++) outputs[i] = put(stream[i]);
    norm_row(inputs, outputs, a->norm->weight, width, a->norm->eps);
}

static void join(const Pass *pass, i64 adds, const Norm *norm) {
    parallel_for(join_token, &(Junction){pass, adds, norm}, pass->tokens, 2 * pass->width);
}

static void norm_heads(real *x, i64 count, const Norm *norm) {
    if (!norm->weight) return;
    for (i64 at = 0; at < count; at += norm->width) norm_row(x + at, x + at, norm->weight, norm->width, norm->eps);
}

typedef struct {
    const Pass *pass;
    const Layer *layer;
    const LayerCache *cache;
} CacheWrite;

// Norms and rotates a token's queries and keys, and writes its keys and values to their slot.
static void write_token(const void *arguments, i64 token) {
    const CacheWrite *a = arguments;
    const Plan *plan = a->cache->plan;
    i64 q_size = plan->heads * plan->width;
    i64 kv_size = plan->kv_heads * plan->width;
    i64 slot = a->pass->slots[token];
    real *q = a->pass->outputs + token * a->layer->qkv.outputs;
    real *k = q + q_size;
    const real *cosines = a->cache->cosines + token * plan->width;
    const real *sines = a->cache->sines + token * plan->width;
    norm_heads(q, q_size, &a->layer->of_queries);
    norm_heads(k, kv_size, &a->layer->of_keys);
    rotate_heads(a->pass->queries + token * q_size, q, cosines, sines, plan->heads, plan->width, 1);
    rotate_heads(a->cache->keys + slot * kv_size, k, cosines, sines, plan->kv_heads, plan->width, 1);
    memcpy(a->cache->values + slot * kv_size, k + kv_size, kv_size * sizeof(real));
}

void dense_layers(const Pass *pass) {
    for (i64 index = 0; index < pass->count; index++) {
        const Layer *layer = &pass->layers[index];
        const LayerCache *cache = &pass->caches[index];
        join(pass, index > 0, &layer->before_attention);
        project(pass, &layer->qkv);
        parallel_for(write_token, &(CacheWrite){pass, layer, cache}, pass->tokens, layer->qkv.outputs);
        attention(&(Attention){pass->inputs, NULL, NULL, pass->queries, cache->keys, cache->values, cache->plan});
        project(pass, &layer->out);
        join(pass, 1, &layer->before_mlp);
        project(pass, &layer->gate_up);
        swiglu(&(SwiGlu){pass->inputs, pass->outputs, pass->tokens, layer->down.inputs});
        project(pass, &layer->down);
    }
    join(pass, 1, NULL);
}
