// The float32 operators of recurrent layers. No token's result depends on how its sequence is cut into runs.
#include "vectors.h"

// The weights are [taps, channels].
void convolve(float *y, const float *x, const i64 *taps, const float *weights, const float *bias, i64 tokens,
              i64 channels, i64 count, i64 silu) {
#pragma omp parallel for if (tokens * channels > WORTH_THREADS)
    for (i64 token = 0; token < tokens; token++) {
        float *out = y + token * channels;
        if (bias)
            memcpy(out, bias, channels * sizeof(float));
        else
            memset(out, 0, channels * sizeof(float));
        for (i64 tap = 0; tap < count; tap++) {
            const float *in = x + taps[token * count + tap] * channels, *weight = weights + tap * channels;
#pragma omp simd
            for (i64 i = 0; i < channels; i++) out[i] += in[i] * weight[i];
        }
        if (silu) {
#pragma omp simd
            for (i64 i = 0; i < channels; i++) out[i] /= 1 + exponential(-out[i]);
        }
    }
}

// One token of the delta rule, for `vectors * LANES` columns of a state. It fetches `ahead` on its way.
INLINE void delta_columns(float *out, float *miss, float *state, const float *q, const float *k, const float *v,
                          float decay, float beta, i64 depth, i64 width, const float *ahead, const int vectors) {
    vec write[4] = {0}, read[4] = {0};
    for (i64 i = 0; i < depth; i++)
        for (int j = 0; j < vectors; j++) write[j] += k[i] * AT(state + i * width + j * LANES);
    for (int j = 0; j < vectors; j++) {
        write[j] = AT(v + j * LANES) - decay * write[j];
        if (miss) AT(miss + j * LANES) = write[j];
        write[j] *= beta;
    }
    for (i64 i = 0; i < depth; i++)
        for (int j = 0; j < vectors; j++) {
            if (j % 2 == 0) __builtin_prefetch(ahead + (i * vectors + j) * LANES, 1, 2);
            vec moved = decay * AT(state + i * width + j * LANES) + k[i] * write[j];
            AT(state + i * width + j * LANES) = moved;
            read[j] += q[i] * moved;
        }
    for (int j = 0; j < vectors; j++) AT(out + j * LANES) = read[j];
}

// States are [slots, heads, depth, width], where width is a multiple of LANES.
void delta(float *y, float *misses, float *states, const float *q, const float *k, const float *v,
           const float *log_decay, const float *beta, const i64 *bounds, const i64 *slots, i64 runs, i64 heads,
           i64 key_heads, i64 depth, i64 width) {
#pragma omp parallel for schedule(dynamic, bounds[runs] == runs ? heads : 1)
    for (i64 job = 0; job < runs * heads; job++) {
        i64 run = job / heads, head = job % heads;
        float *state = states + (slots[run] * heads + head) * depth * width;
        for (i64 token = bounds[run]; token < bounds[run + 1]; token++) {
            i64 row = token * heads + head, key = (token * key_heads + head / (heads / key_heads)) * depth, at = 0;
            float decay = expf(log_decay[row]);
            // Decoding reads each state once, from memory, so it fetches the next head's meanwhile.
            const float *ahead = bounds[runs] == runs ? state + depth * width : state;
#define COLUMNS(vectors)                                                                                          \
    delta_columns(y + row * width + at, misses ? misses + row * width + at : 0, state + at, q + key, k + key,     \
                  v + row * width + at, decay, beta[row], depth, width, ahead + at * depth, vectors)
            for (; at + 4 * LANES <= width; at += 4 * LANES) COLUMNS(4);
            for (; at < width; at += LANES) COLUMNS(1);
        }
    }
}

// The two passes of `ScannedDelta`. `spare` starts as the first states, and `d_states` as the last ones' gradient.
void delta_backward(float *dq, float *dk, float *dv, float *d_log_decay, float *d_beta, float *d_states, float *spare,
                    const float *dy, const float *misses, const float *q, const float *k, const float *v,
                    const float *log_decay, const float *beta, const i64 *bounds, i64 runs, i64 heads, i64 key_heads,
                    i64 depth, i64 width) {
#pragma omp parallel for schedule(dynamic)
    for (i64 job = 0; job < runs * heads; job++) {
        i64 run = job / heads, head = job % heads;
        float *restrict state = spare + job * depth * width, *restrict gradient = d_states + job * depth * width;
#define TOKEN                                                                                        \
    i64 row = token * heads + head, key = (token * key_heads + head / (heads / key_heads)) * depth; \
    const float *restrict d_out = dy + row * width, *restrict miss = misses + row * width;           \
    float decay = expf(log_decay[row]), strength = beta[row], *restrict d_value = dv + row * width
        for (i64 token = bounds[run + 1] - 1; token >= bounds[run]; token--) {
            TOKEN;
            memset(d_value, 0, width * sizeof(float));
            for (i64 i = 0; i < depth; i++) {
                vec sum = {0};
                float query = q[key + i], own = k[key + i];
                for (i64 j = 0; j < width; j += LANES) {
                    vec whole = AT(gradient + i * width + j) += query * AT(d_out + j);
                    AT(d_value + j) += own * whole;
                    sum += whole * AT(miss + j);
                }
                dk[row * depth + i] = lane_sum(sum) * strength;
            }
            d_beta[row] = 0;
            for (i64 j = 0; j < width; j++) d_beta[row] += d_value[j] * miss[j], d_value[j] *= strength;
            for (i64 i = 0; i < depth; i++) {
                float own = k[key + i];
                for (i64 j = 0; j < width; j += LANES)
                    AT(gradient + i * width + j) = decay * (AT(gradient + i * width + j) - own * AT(d_value + j));
            }
        }
        double product = 0;
#pragma omp simd reduction(+ : product)
        for (i64 i = 0; i < depth * width; i++) product += gradient[i] * state[i];
        for (i64 token = bounds[run]; token < bounds[run + 1]; token++) {
            TOKEN;
            d_log_decay[row] = product;
            for (i64 i = 0; i < depth; i++) {
                vec by_key = {0}, by_query = {0};
                float own = k[key + i] * strength;
                for (i64 j = 0; j < width; j += LANES) {
                    vec decayed = decay * AT(state + i * width + j), moved = decayed + own * AT(miss + j);
                    AT(state + i * width + j) = moved;
                    by_key += decayed * AT(d_value + j), by_query += moved * AT(d_out + j);
                }
                dk[row * depth + i] -= lane_sum(by_key);
                product -= q[key + i] * (dq[row * depth + i] = lane_sum(by_query));
            }
            for (i64 j = 0; j < width; j++) product += d_value[j] * v[row * width + j];
        }
    }
}
