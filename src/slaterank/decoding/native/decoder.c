/* One step of the page decoder. It mirrors `Network.step`. */
#include "native.h"

#define FARTHEST 8 /* as in nn/attention.py */
#define DECAYS 3   /* these two as in nn/relations.py */
#define PAIR_UNITS 16

/* Multiplies x by gate number `at`, if that is in use. */
FAST static void gate(float *restrict x, const float *restrict gates, int64_t at, int64_t width) {
    for (int64_t k = 0; at >= 0 && k < width; k++) x[k] *= gates[at * width + k];
}

/* The pair units' linear map of one item's numbers. */
FAST static void number_units(const Decoder *d, const float *pair_features, float *units) {
    const float *weight = d->pair_weight + (d->keys + d->vector_count) * PAIR_UNITS;
    float sums[PAIR_UNITS] = {0};
    for (int64_t n = 0; n < d->numbers; n++)
        add_scaled(sums, weight + n * PAIR_UNITS, pair_features[d->keys + n], PAIR_UNITS);
    memcpy(units, sums, sizeof sums);
}

/* What all candidates share: each placed item's weight at each decay, its units, and the means of the numbers above. */
FAST static void summarise_above(const Decoder *d, const float *above, int64_t placed, float *weights, float *units,
                                 float *means) {
    memset(means, 0, DECAYS * d->numbers * sizeof *means);
    for (int64_t j = 0; j < placed; j++) number_units(d, above + j * d->pair_width, units + j * PAIR_UNITS);
    for (int decay = 0; decay < DECAYS; decay++) {
        float weight = 1, total = 0;
        for (int64_t j = placed; j--; weight = weight > 1e-12f ? weight * d->decays[decay] : 0)
            total += weights[j * DECAYS + decay] = weight;
        for (int64_t j = 0; j < placed; j++)
            add_scaled(means + decay * d->numbers, above + j * d->pair_width + d->keys,
                       weights[j * DECAYS + decay] / total, d->numbers);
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
        for (int u = 0; u < PAIR_UNITS; u++)
            units[u] = d->pair_bias[u] + own_units[u] - their_units[j * PAIR_UNITS + u];
        for (int64_t k = 0; k < likenesses; k++)
            add_scaled(units, d->pair_weight + k * PAIR_UNITS, pair[k], PAIR_UNITS);
        for (int u = 0; u < PAIR_UNITS; u++) pair[likenesses + u] = fmaxf(units[u], 0);
        for (int decay = 0; decay < DECAYS; decay++) add_scaled(sums[decay], pair, weights[j * DECAYS + decay], summed);
    }
    for (int decay = 0; decay < DECAYS; decay++) {
        for (int64_t f = 0; f < summed; f++) inputs[f * DECAYS + decay] = logf(1 + sums[decay][f]);
        for (int64_t n = 0; n < d->numbers; n++) inputs[(summed + n) * DECAYS + decay] = means[decay * d->numbers + n];
    }
}

/* Of `placed` rows of `values` and then `own`. It takes 32 columns at a time, whose sums stay in registers. */
FAST static inline void weighted_sum(const float *weights, const float *values, int64_t stride, int64_t placed,
                                     const float *own, int64_t size, float *out) {
    int64_t k = 0;
    for (; k + 32 <= size; k += 32) {
        __m256 sums[4];
        for (int at = 0; at < 4; at++) sums[at] = _mm256_loadu_ps(own + k + 8 * at) * weights[placed];
        for (int64_t j = 0; j < placed; j++)
            for (int at = 0; at < 4; at++) sums[at] += _mm256_loadu_ps(values + j * stride + k + 8 * at) * weights[j];
        for (int at = 0; at < 4; at++) _mm256_storeu_ps(out + k + 8 * at, sums[at]);
    }
    for (int64_t rest = k; rest < size; rest++) out[rest] = own[rest] * weights[placed];
    for (int64_t j = 0; k < size && j < placed; j++) add_scaled(out + k, values + j * stride + k, weights[j], size - k);
}

/* One candidate attends to the placed items and to itself. `keys` and `values` are this layer's part of the cache. */
FAST static void attend(const Decoder *d, const Layer *layer, const float *query, const float *key, const float *value,
                        const float *keys, const float *values, int64_t placed, float *out) {
    const int64_t size = d->width / d->heads, stride = d->layer_count * d->width;
    const float scale = 1 / sqrtf(size);
    float scores[placed + 1];
    for (int64_t head = 0, start = 0; head < d->heads; head++, start += size) {
        float highest = -1e30f, total = 0;
        for (int64_t j = 0; j <= placed; j++) {
            const int64_t distance = placed - j < FARTHEST ? placed - j : FARTHEST;
            scores[j] = scale * dot(query + start, (j < placed ? keys + j * stride : key) + start, size) +
                        layer->distance_bias[distance * d->heads + head];
            highest = fmaxf(highest, scores[j]);
        }
        for (int64_t j = 0; j <= placed; j++) total += scores[j] = exponential(scores[j] - highest);
        for (int64_t j = 0; j <= placed; j++) scores[j] /= total;
        weighted_sum(scores, values + start, stride, placed, value + start, size, out + start);
    }
}

typedef struct {
    float *x, *normed, *gates, *qkv, *wide, *weights, *units, *means;
    uint8_t *bytes;
} Scratch;

FAST void project(const Decoder *d, const Layer *layer, const float *x, int64_t count, float *normed,
                  float *restrict gates, float *qkv, uint8_t *bytes) {
    const int64_t width = d->width, size = layer->gate.outputs;
    layer_norm(&layer->attention_norm, x, count, width, normed);
    if (size) linear(&layer->gate, normed, width, count, gates, 0, bytes);
    for (int64_t k = 0; k < count * size; k++) gates[k] = sigmoid(gates[k]);
    for (int64_t c = 0; c < count; c++) gate(normed + c * width, gates + c * size, d->gate_x, width);
    linear(&layer->qkv, normed, width, count, qkv, 0, bytes);
    for (int64_t c = 0; c < count; c++) {
        gate(qkv + 3 * c * width, gates + c * size, d->gate_q, width);
        gate(qkv + (3 * c + 1) * width, gates + c * size, d->gate_k, width);
    }
}

FAST static void decode_chunk(const Decoder *d, const States *states, const int64_t *rows, int64_t count,
                              const Cache *cache, int64_t placed, Scratch *s, float *logits, float *new_keys,
                              float *new_values) {
    const int64_t width = d->width, bytes = width * sizeof(float);
    for (int64_t c = 0; c < count; c++) memcpy(s->x + c * width, states->vector + rows[c] * width, bytes);
    if (d->relations_out.outputs) {
        for (int64_t c = 0; c < count; c++)
            relations(d, states->pair_features + rows[c] * d->pair_width, cache->pair_features, placed, s->weights,
                      s->units, s->means, s->wide + c * d->relations_out.inputs);
        linear(&d->relations_out, s->wide, d->relations_out.inputs, count, s->x, 1, s->bytes);
    }
    for (int64_t at = 0; at < d->layer_count; at++) {
        const Layer *layer = d->layers + at;
        if (at)
            project(d, layer, s->x, count, s->normed, s->gates, s->qkv, s->bytes); /* the first's are in the states */
        for (int64_t c = 0; c < count; c++) {
            const float *query = at ? s->qkv + c * 3 * width : states->query + rows[c] * width;
            const float *key = at ? query + width : states->key + rows[c] * width;
            const float *value = at ? key + width : states->value + rows[c] * width;
            float *out = s->normed + c * width;
            attend(d, layer, query, key, value, cache->keys + at * width, cache->values + at * width, placed, out);
            if (at)
                gate(out, s->gates + c * layer->gate.outputs, d->gate_out, width);
            else if (d->gate_out >= 0)
                gate(out, states->out_gate, rows[c], width);
            memcpy(new_keys + (c * d->layer_count + at) * width, key, bytes);
            memcpy(new_values + (c * d->layer_count + at) * width, value, bytes);
        }
        linear(&layer->out, s->normed, width, count, s->x, 1, s->bytes);
        layer_norm(&layer->feed_norm, s->x, count, width, s->normed);
        linear(&layer->feed_in, s->normed, width, count, s->wide, 0, s->bytes);
        silu(s->wide, count * d->hidden);
        linear(&layer->feed_out, s->wide, d->hidden, count, s->x, 1, s->bytes);
    }
    layer_norm(&d->norm, s->x, count, width, s->normed);
    for (int64_t c = 0; c < count; c++)
        for (int64_t t = 0; t < d->targets; t++)
            logits[c * d->targets + t] = dot(s->normed + c * width, d->head_weight + t * width, width) +
                                         d->head_bias[t] +
                                         (d->residual ? states->pointwise[rows[c] * d->targets + t] : 0);
}

FAST int score(const Decoder *d, const States *states, const int64_t *rows, int64_t count, const Cache *cache,
               int64_t placed, float *logits, float *new_keys, float *new_values) {
    const int64_t width = d->width, stride = d->layer_count * width;
    const int64_t widest = padded(d->hidden + d->relations_out.inputs + width, 8);
    const int64_t floats = CHUNK * (9 * width + widest) + placed * (DECAYS + PAIR_UNITS) + DECAYS * d->numbers;
    Scratch s = {.x = malloc(floats * sizeof(float) + CHUNK * widest)};
    if (!s.x) return 0;
    s.normed = s.x + CHUNK * width;
    s.gates = s.normed + CHUNK * width;
    s.qkv = s.gates + CHUNK * 4 * width;
    s.wide = s.qkv + CHUNK * 3 * width;
    s.weights = s.wide + CHUNK * widest;
    s.units = s.weights + placed * DECAYS;
    s.means = s.units + placed * PAIR_UNITS;
    s.bytes = (uint8_t *)(s.x + floats);
    if (d->relations_out.outputs) summarise_above(d, cache->pair_features, placed, s.weights, s.units, s.means);
    for (int64_t at = 0; at < count; at += CHUNK)
        decode_chunk(d, states, rows + at, smaller(count - at, CHUNK), cache, placed, &s, logits + at * d->targets,
                     new_keys + at * stride, new_values + at * stride);
    free(s.x);
    return 1;
}

/* `score` for `rows` [paths][count]. Each path's part of the cache has room for `slots`. */
EXPORTED int score_paths(const Decoder *d, const States *states, const int64_t *rows, int64_t paths, int64_t count,
                         const Cache *cache, int64_t slots, int64_t placed, float *logits, const Cache *entries) {
    const int64_t stride = d->layer_count * d->width;
    for (int64_t path = 0; path < paths; path++) {
        const int64_t slot = path * slots, at = path * count;
        const Cache own = {cache->keys + slot * stride, cache->values + slot * stride,
                           cache->pair_features + slot * d->pair_width};
        if (!score(d, states, rows + at, count, &own, placed, logits + at * d->targets, entries->keys + at * stride,
                   entries->values + at * stride))
            return 0;
    }
    return 1;
}
