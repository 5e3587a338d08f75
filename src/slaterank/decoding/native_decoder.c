/* One step of the page decoder in int8, for x86 with AVX2. It mirrors `Network.step`, and native_backend.py calls it.
 *
 * Weights have 7 bits with a scale per output, and activations 7 bits with a scale per row. With 7 bits, four products
 * fit in an int16, so AVX2 never saturates. The sums are exact integers, so every kernel gives the same result.
 */
#include <stdint.h>

enum { UNSUPPORTED, AVX2, VNNI };

#if !defined(__x86_64__)
int best_kernel(void) { return UNSUPPORTED; }
#else
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FAST __attribute__((target("avx2,fma")))
#define PANEL 16     /* outputs whose weights are stored together: [outputs / PANEL][inputs / 4][PANEL][4] */
#define TILE 4       /* rows that share one pass over a panel */
#define CHUNK 48     /* candidates at a time; it keeps the activations in the cache */
#define LEVELS 127   /* of an activation */
#define FARTHEST 8   /* as in nn/attention.py */
#define DECAYS 3     /* these two as in nn/relations.py */
#define PAIR_UNITS 16

typedef struct {
    int64_t inputs, outputs; /* the stored weights are padded to a multiple of 8 inputs and PANEL outputs */
    const int8_t *weights;
    const float *scales, *sums, *bias; /* per output; `sums` is of the dequantised weights */
} Linear;

typedef struct { const float *weight, *bias; } Norm;

typedef struct {
    Norm attention_norm, feed_norm;
    Linear gate, qkv, out, feed_in, feed_out;
    const float *distance_bias; /* [FARTHEST + 1][heads] */
} Layer;

typedef struct {
    int64_t kernel, width, heads, hidden, layer_count, targets, residual;
    int64_t gate_x, gate_q, gate_k, gate_out; /* each gate's place among the gate layer's outputs, or -1 */
    int64_t keys, numbers, vector_count, pair_width;
    const int64_t *vector_sizes;
    const float *decays, *pair_weight, *pair_bias; /* the weight is [likenesses + numbers][PAIR_UNITS] */
    Linear relations_out;
    const Layer *layers;
    Norm norm;
    const float *head_weight, *head_bias;
} Decoder;

typedef struct { const float *vector, *query, *key, *value, *out_gate, *pair_features, *pointwise; } States;

typedef struct { const float *keys, *values, *pair_features; } Cache;

int best_kernel(void) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512f")) return VNNI;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? AVX2 : UNSUPPORTED;
}

static int64_t padded(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

static int32_t four_bytes(const uint8_t *bytes) {
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* sums[TILE][PANEL] of TILE rows of `depth` activations with one panel. */
FAST static void tile_avx2(const uint8_t *rows, int64_t depth, const int8_t *panel, int32_t *sums) {
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i total[TILE][2] = {{{0}}};
    for (int64_t k = 0; k < depth; k += 8) {
        const __m256i *weights = (const __m256i *)(panel + k * PANEL);
        for (int row = 0; row < TILE; row++) {
            __m256i first = _mm256_set1_epi32(four_bytes(rows + row * depth + k));
            __m256i second = _mm256_set1_epi32(four_bytes(rows + row * depth + k + 4));
            for (int half = 0; half < 2; half++) {
                __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(first, _mm256_loadu_si256(weights + half)),
                                                 _mm256_maddubs_epi16(second, _mm256_loadu_si256(weights + 2 + half)));
                total[row][half] = _mm256_add_epi32(total[row][half], _mm256_madd_epi16(pairs, ones));
            }
        }
    }
    memcpy(sums, total, sizeof total);
}

__attribute__((target("avx512f,avx512vnni")))
static void tile_vnni(const uint8_t *rows, int64_t depth, const int8_t *panel, int32_t *sums) {
    __m512i total[TILE][2] = {{{0}}};
    for (int64_t k = 0; k < depth; k += 8)
        for (int row = 0; row < TILE; row++)
            for (int part = 0; part < 2; part++) {
                __m512i activations = _mm512_set1_epi32(four_bytes(rows + row * depth + k + 4 * part));
                __m512i weights = _mm512_loadu_si512(panel + (k + 4 * part) * PANEL);
                total[row][part] = _mm512_dpbusd_epi32(total[row][part], activations, weights);
            }
    for (int row = 0; row < TILE; row++)
        _mm512_storeu_si512(sums + row * PANEL, _mm512_add_epi32(total[row][0], total[row][1]));
}

/* y[count][outputs] = x[count][inputs] W + b, or with `adds` y += that. `bytes` has room for CHUNK padded rows. */
FAST static void linear(int64_t kernel, const Linear *layer, const float *restrict x, int64_t count, float *restrict y,
                        int adds, uint8_t *restrict bytes) {
    const int64_t inputs = layer->inputs, outputs = layer->outputs, depth = padded(inputs, 8);
    float steps[CHUNK], lows[CHUNK];
    for (int64_t row = 0; row < count; row++) {
        const float *own = x + row * inputs;
        float low = own[0], high = own[0];
        for (int64_t k = 0; k < inputs; k++) low = fminf(low, own[k]), high = fmaxf(high, own[k]);
        lows[row] = low, steps[row] = (high - low) / LEVELS + 1e-30f;
        const float inverse = 1 / steps[row];
        uint8_t *quantised = bytes + row * depth;
        for (int64_t k = 0; k < inputs; k++) quantised[k] = (uint8_t)(int32_t)((own[k] - low) * inverse + 0.5f);
    }
    for (int64_t first = 0; first < outputs; first += PANEL) {
        const int64_t size = outputs - first < PANEL ? outputs - first : PANEL;
        for (int64_t top = 0; top < count; top += TILE) {
            int32_t sums[TILE * PANEL];
            (kernel == VNNI ? tile_vnni : tile_avx2)(bytes + top * depth, depth, layer->weights + first * depth, sums);
            for (int64_t row = top; row < top + TILE && row < count; row++) {
                float results[PANEL], *out = y + row * outputs + first;
                for (int at = 0; at < PANEL; at++)
                    results[at] = sums[(row - top) * PANEL + at] * steps[row] * layer->scales[first + at] +
                                  lows[row] * layer->sums[first + at] + layer->bias[first + at];
                if (size == PANEL && !adds) memcpy(out, results, sizeof results);
                else for (int64_t at = 0; at < size; at++) out[at] = results[at] + (adds ? out[at] : 0);
            }
        }
    }
}

/* Within 1e-5 of expf, in a form that the compiler vectorises. */
FAST static inline float exponential(float x) {
    float power = fmaxf(fminf(x, 80.0f), -80.0f) * 1.44269504f, whole = floorf(power), part = power - whole;
    union { int32_t bits; float value; } scale = {((int32_t)whole + 127) << 23};
    return scale.value * (1.0000026f + part * (0.69300383f + part * (0.24144276f + part * (0.05201146f + part * 0.01353417f))));
}

FAST static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

FAST static inline float dot(const float *a, const float *b, int64_t size) {
    float sum = 0;
    for (int64_t k = 0; k < size; k++) sum += a[k] * b[k];
    return sum;
}

FAST static inline void add_scaled(float *restrict total, const float *restrict x, float factor, int64_t size) {
    for (int64_t k = 0; k < size; k++) total[k] += factor * x[k];
}

FAST static void layer_norm(const Norm *norm, const float *restrict x, int64_t count, int64_t width, float *restrict y) {
    for (; count--; x += width, y += width) {
        float mean = 0, variance = 0;
        for (int64_t k = 0; k < width; k++) mean += x[k];
        mean /= width;
        for (int64_t k = 0; k < width; k++) variance += (x[k] - mean) * (x[k] - mean);
        const float factor = 1 / sqrtf(variance / width + 1e-5f);
        for (int64_t k = 0; k < width; k++) y[k] = (x[k] - mean) * factor * norm->weight[k] + norm->bias[k];
    }
}

/* y = x, times its gate if that is in use. */
FAST static void gated(float *y, const float *x, const float *gates, int64_t gate, int64_t width) {
    if (gate < 0) memmove(y, x, width * sizeof *x);
    else for (int64_t k = 0; k < width; k++) y[k] = x[k] * gates[gate * width + k];
}

/* The pair units' linear map of one item's numbers. */
FAST static void number_units(const Decoder *d, const float *pair_features, float *units) {
    const float *weight = d->pair_weight + (d->keys + d->vector_count) * PAIR_UNITS;
    memset(units, 0, PAIR_UNITS * sizeof *units);
    for (int64_t n = 0; n < d->numbers; n++) add_scaled(units, weight + n * PAIR_UNITS, pair_features[d->keys + n], PAIR_UNITS);
}

/* What all candidates share: each placed item's weight at each decay, its units, and the means of the numbers above. */
FAST static void summarise_above(const Decoder *d, const float *above, int64_t placed, float *weights, float *units, float *means) {
    memset(means, 0, DECAYS * d->numbers * sizeof *means);
    for (int64_t j = 0; j < placed; j++) number_units(d, above + j * d->pair_width, units + j * PAIR_UNITS);
    for (int decay = 0; decay < DECAYS; decay++) {
        float weight = 1, total = 0;
        for (int64_t j = placed; j--; weight = weight > 1e-12f ? weight * d->decays[decay] : 0)
            total += weights[j * DECAYS + decay] = weight;
        for (int64_t j = 0; j < placed; j++)
            add_scaled(means + decay * d->numbers, above + j * d->pair_width + d->keys, weights[j * DECAYS + decay] / total, d->numbers);
    }
}

/* One candidate's inputs [features][DECAYS] of the relations' output layer. */
FAST static void relations(const Decoder *d, const float *own, const float *above, int64_t placed, const float *weights,
                           const float *their_units, const float *means, float *inputs) {
    const int64_t likenesses = d->keys + d->vector_count, summed = likenesses + PAIR_UNITS;
    float own_units[PAIR_UNITS], pair[summed], sums[DECAYS][summed];
    memset(sums, 0, sizeof sums);
    number_units(d, own, own_units);
    for (int64_t j = 0; j < placed; j++) {
        const float *other = above + j * d->pair_width;
        for (int64_t k = 0; k < d->keys; k++) pair[k] = own[k] == other[k] && own[k] > 0;
        for (int64_t v = 0, start = d->keys + d->numbers; v < d->vector_count; start += d->vector_sizes[v++]) {
            const float cosine = fmaxf(dot(own + start, other + start, d->vector_sizes[v]), 0);
            pair[d->keys + v] = cosine * cosine;
        }
        float units[PAIR_UNITS];
        for (int u = 0; u < PAIR_UNITS; u++) units[u] = d->pair_bias[u] + own_units[u] - their_units[j * PAIR_UNITS + u];
        for (int64_t k = 0; k < likenesses; k++) add_scaled(units, d->pair_weight + k * PAIR_UNITS, pair[k], PAIR_UNITS);
        for (int u = 0; u < PAIR_UNITS; u++) pair[likenesses + u] = fmaxf(units[u], 0);
        for (int decay = 0; decay < DECAYS; decay++) add_scaled(sums[decay], pair, weights[j * DECAYS + decay], summed);
    }
    for (int decay = 0; decay < DECAYS; decay++) {
        for (int64_t f = 0; f < summed; f++) inputs[f * DECAYS + decay] = logf(1 + sums[decay][f]);
        for (int64_t n = 0; n < d->numbers; n++) inputs[(summed + n) * DECAYS + decay] = means[decay * d->numbers + n];
    }
}

/* One candidate attends to the placed items and to itself. `keys` and `values` are this layer's part of the cache. */
FAST static void attend(const Decoder *d, const Layer *layer, const float *query, const float *key, const float *value,
                        const float *keys, const float *values, int64_t placed, float *out) {
    const int64_t size = d->width / d->heads, stride = d->layer_count * d->width;
    const float scale = 1 / sqrtf(size);
    float scores[placed + 1];
    memset(out, 0, d->width * sizeof *out);
    for (int64_t head = 0, start = 0; head < d->heads; head++, start += size) {
        float highest = -1e30f, total = 0;
        for (int64_t j = 0; j <= placed; j++) {
            const int64_t distance = placed - j < FARTHEST ? placed - j : FARTHEST;
            scores[j] = scale * dot(query + start, (j < placed ? keys + j * stride : key) + start, size) +
                        layer->distance_bias[distance * d->heads + head];
            highest = fmaxf(highest, scores[j]);
        }
        for (int64_t j = 0; j <= placed; j++) total += scores[j] = exponential(scores[j] - highest);
        for (int64_t j = 0; j <= placed; j++)
            add_scaled(out + start, (j < placed ? values + j * stride : value) + start, scores[j] / total, size);
    }
}

typedef struct { float *x, *normed, *gates, *qkv, *wide, *weights, *units, *means; uint8_t *bytes; } Scratch;

/* The gated Q, K and V [count][3 width] of a later layer. The first layer's come with the states. */
FAST static void project(const Decoder *d, const Layer *layer, int64_t count, Scratch *s) {
    const int64_t width = d->width, gates = layer->gate.outputs;
    layer_norm(&layer->attention_norm, s->x, count, width, s->normed);
    if (gates) linear(d->kernel, &layer->gate, s->normed, count, s->gates, 0, s->bytes);
    float *restrict values = s->gates;
    for (int64_t k = 0; k < count * gates; k++) values[k] = sigmoid(values[k]);
    for (int64_t c = 0; c < count; c++) gated(s->normed + c * width, s->normed + c * width, values + c * gates, d->gate_x, width);
    linear(d->kernel, &layer->qkv, s->normed, count, s->qkv, 0, s->bytes);
    for (int64_t c = 0; c < count; c++) {
        float *query = s->qkv + c * 3 * width;
        gated(query, query, values + c * gates, d->gate_q, width);
        gated(query + width, query + width, values + c * gates, d->gate_k, width);
    }
}

FAST static void decode_chunk(const Decoder *d, const States *states, const int64_t *rows, int64_t count, const Cache *cache,
                              int64_t placed, Scratch *s, float *logits, float *new_keys, float *new_values) {
    const int64_t width = d->width, bytes = width * sizeof(float);
    for (int64_t c = 0; c < count; c++) memcpy(s->x + c * width, states->vector + rows[c] * width, bytes);
    if (d->relations_out.outputs) {
        for (int64_t c = 0; c < count; c++)
            relations(d, states->pair_features + rows[c] * d->pair_width, cache->pair_features, placed, s->weights,
                      s->units, s->means, s->wide + c * d->relations_out.inputs);
        linear(d->kernel, &d->relations_out, s->wide, count, s->x, 1, s->bytes);
    }
    for (int64_t at = 0; at < d->layer_count; at++) {
        const Layer *layer = d->layers + at;
        if (at) project(d, layer, count, s);
        for (int64_t c = 0; c < count; c++) {
            const float *query = at ? s->qkv + c * 3 * width : states->query + rows[c] * width;
            const float *key = at ? query + width : states->key + rows[c] * width;
            const float *value = at ? key + width : states->value + rows[c] * width;
            float *out = s->normed + c * width;
            attend(d, layer, query, key, value, cache->keys + at * width, cache->values + at * width, placed, out);
            if (at) gated(out, out, s->gates + c * layer->gate.outputs, d->gate_out, width);
            else if (d->gate_out >= 0) gated(out, out, states->out_gate, rows[c], width);
            memcpy(new_keys + (c * d->layer_count + at) * width, key, bytes);
            memcpy(new_values + (c * d->layer_count + at) * width, value, bytes);
        }
        linear(d->kernel, &layer->out, s->normed, count, s->x, 1, s->bytes);
        layer_norm(&layer->feed_norm, s->x, count, width, s->normed);
        linear(d->kernel, &layer->feed_in, s->normed, count, s->wide, 0, s->bytes);
        float *restrict hidden = s->wide;
        for (int64_t k = 0, size = count * d->hidden; k < size; k++) hidden[k] *= sigmoid(hidden[k]);
        linear(d->kernel, &layer->feed_out, s->wide, count, s->x, 1, s->bytes);
    }
    layer_norm(&d->norm, s->x, count, width, s->normed);
    for (int64_t c = 0; c < count; c++)
        for (int64_t t = 0; t < d->targets; t++)
            logits[c * d->targets + t] = dot(s->normed + c * width, d->head_weight + t * width, width) + d->head_bias[t] +
                                         (d->residual ? states->pointwise[rows[c] * d->targets + t] : 0);
}

/* Candidates `rows` [paths][count] below `placed` items. Each path's cache has room for `slots`. 0 if memory ran out. */
FAST int step(const Decoder *d, const States *states, const int64_t *rows, int64_t paths, int64_t count, const float *keys,
              const float *values, const float *pair_features, int64_t slots, int64_t placed, float *logits,
              float *new_keys, float *new_values) {
    const int64_t width = d->width, stride = d->layer_count * width;
    const int64_t widest = padded(d->hidden + d->relations_out.inputs + width, 8);
    const int64_t floats = CHUNK * (9 * width + widest) + placed * (DECAYS + PAIR_UNITS) + DECAYS * d->numbers;
    Scratch s = {.x = malloc(floats * sizeof(float) + CHUNK * widest)};
    if (!s.x) return 0;
    s.normed = s.x + CHUNK * width, s.gates = s.normed + CHUNK * width, s.qkv = s.gates + CHUNK * 4 * width;
    s.wide = s.qkv + CHUNK * 3 * width, s.weights = s.wide + CHUNK * widest, s.units = s.weights + placed * DECAYS;
    s.means = s.units + placed * PAIR_UNITS, s.bytes = (uint8_t *)(s.x + floats);
    for (int64_t path = 0; path < paths; path++) {
        const Cache cache = {keys + path * slots * stride, values + path * slots * stride, pair_features + path * slots * d->pair_width};
        if (d->relations_out.outputs) summarise_above(d, cache.pair_features, placed, s.weights, s.units, s.means);
        for (int64_t at = path * count; at < (path + 1) * count; at += CHUNK) {
            const int64_t left = (path + 1) * count - at;
            decode_chunk(d, states, rows + at, left < CHUNK ? left : CHUNK, &cache, placed, &s, logits + at * d->targets,
                         new_keys + at * stride, new_values + at * stride);
        }
    }
    free(s.x);
    return 1;
}

/* One linear layer alone, for any number of rows. 0 if memory ran out. */
FAST int apply_linear(int64_t kernel, const Linear *layer, const float *x, int64_t count, float *y) {
    uint8_t *bytes = malloc(CHUNK * padded(layer->inputs, 8));
    for (int64_t at = 0; bytes && at < count; at += CHUNK)
        linear(kernel, layer, x + at * layer->inputs, count - at < CHUNK ? count - at : CHUNK, y + at * layer->outputs, 0, bytes);
    free(bytes);
    return bytes != NULL;
}
#endif
