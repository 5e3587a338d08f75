/* One step of the page decoder. It mirrors `Network.step`. */
#include "native.h"

/* Multiplies x by gate number `at`, if that is in use. */
FAST static void gate(float *restrict x, const float *restrict gates, int64_t at, int64_t width) {
    for (int64_t k = 0; at >= 0 && k < width; k++) x[k] *= gates[at * width + k];
}

/* The pair units' linear map of one item's numbers. */
FAST static void number_units(const Relations *r, const float *pair_features, float *restrict units) {
    const float *weight = r->pair_weight + (r->keys + r->vector_count) * r->unit_count;
    memset(units, 0, r->unit_count * sizeof *units);
    for (int64_t n = 0; n < r->numbers; n++)
        add_scaled(units, weight + n * r->unit_count, pair_features[r->keys + n], r->unit_count);
}

/* What all candidates share: each placed item's weight at each decay, its units, and the means of the numbers above. */
typedef struct {
    const float *pair_features;
    int64_t placed, pair_width;
    float *weights, *units, *means;
} Above;

FAST static void summarise_above(const Relations *r, const Above *above) {
    const int64_t decays = r->decay_count;
    memset(above->means, 0, decays * r->numbers * sizeof(float));
    for (int64_t j = 0; j < above->placed; j++)
        number_units(r, above->pair_features + j * above->pair_width, above->units + j * r->unit_count);
    for (int64_t decay = 0; decay < decays; decay++) {
        float weight = 1, total = 0;
        for (int64_t j = above->placed - 1; j >= 0; j--) {
            above->weights[j * decays + decay] = weight;
            total += weight;
            weight = weight > 1e-12f ? weight * r->decays[decay] : 0; /* denormal numbers are very slow */
        }
        for (int64_t j = 0; j < above->placed; j++)
            add_scaled(above->means + decay * r->numbers, above->pair_features + j * above->pair_width + r->keys,
                       above->weights[j * decays + decay] / total, r->numbers);
    }
}

/* One candidate's inputs [features][decays] of the relations' output layer. */
FAST static void relations(const Relations *r, const float *own, const Above *above, float *inputs) {
    const int64_t decays = r->decay_count, unit_count = r->unit_count;
    const int64_t likenesses = r->keys + r->vector_count, summed = likenesses + unit_count;
    float own_units[unit_count], units[unit_count], pair[summed], sums[decays][summed];
    memset(sums, 0, sizeof sums);
    number_units(r, own, own_units);
    for (int64_t j = 0; j < above->placed; j++) {
        const float *other = above->pair_features + j * above->pair_width;
        for (int64_t k = 0; k < r->keys; k++) pair[k] = own[k] == other[k] && own[k] > 0;
        for (int64_t v = 0, start = r->keys + r->numbers; v < r->vector_count; start += r->vector_sizes[v++]) {
            const float cosine = fmaxf(dot(own + start, other + start, r->vector_sizes[v]), 0);
            pair[r->keys + v] = cosine * cosine;
        }
        for (int64_t u = 0; u < unit_count; u++)
            units[u] = r->pair_bias[u] + own_units[u] - above->units[j * unit_count + u];
        for (int64_t k = 0; k < likenesses; k++)
            if (pair[k] != 0) add_scaled(units, r->pair_weight + k * unit_count, pair[k], unit_count);
        for (int64_t u = 0; u < unit_count; u++) pair[likenesses + u] = fmaxf(units[u], 0);
        for (int64_t decay = 0; decay < decays; decay++)
            add_scaled(sums[decay], pair, above->weights[j * decays + decay], summed);
    }
    for (int64_t decay = 0; decay < decays; decay++) {
        for (int64_t f = 0; f < summed; f++) inputs[f * decays + decay] = logf(1 + sums[decay][f]);
        for (int64_t n = 0; n < r->numbers; n++)
            inputs[(summed + n) * decays + decay] = above->means[decay * r->numbers + n];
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
            const int64_t distance = smaller(placed - j, layer->farthest);
            scores[j] = scale * dot(query + start, (j < placed ? keys + j * stride : key) + start, size) +
                        layer->distance_bias[distance * d->heads + head];
            highest = fmaxf(highest, scores[j]);
        }
        for (int64_t j = 0; j <= placed; j++) total += scores[j] = exponential(scores[j] - highest);
        for (int64_t j = 0; j <= placed; j++) scores[j] /= total;
        scores[placed] *= layer->own_share;
        weighted_sum(scores, values + start, stride, placed, value + start, size, out + start);
    }
}

typedef struct {
    float *x, *normed, *gates, *qkv, *wide;
    Above above;
    uint8_t *bytes;
} Scratch;

/* The gated Q, K and V [count][3 width] of x, and all the layer's gates. `normed` is scratch. */
FAST static void project(const Decoder *d, const Layer *layer, const float *x, int64_t count, float *normed,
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

FAST int add_first_layer(const Decoder *d, const States *states, const int64_t *rows, int64_t count,
                         FirstLayer *first) {
    const int64_t width = d->width, bytes = width * sizeof(float), gate_width = d->layers->gate.outputs;
    float *x = count > 0 ? malloc(count * 9 * bytes + CHUNK * padded(width, DEPTH)) : NULL;
    if (!x) return 0;
    float *normed = x + count * width, *gates = normed + count * width, *qkv = gates + count * 4 * width;
    for (int64_t c = 0; c < count; c++) memcpy(x + c * width, states->vector + rows[c] * width, bytes);
    project(d, d->layers, x, count, normed, gates, qkv, (uint8_t *)(x + count * 9 * width));
    for (int64_t c = 0; c < count; c++) {
        float *entry = first->entries + first->count * 4 * width;
        memcpy(entry, qkv + c * 3 * width, 3 * bytes);
        if (d->gate_out >= 0) memcpy(entry + 3 * width, gates + c * gate_width + d->gate_out * width, bytes);
        first->entry_of[rows[c]] = first->count++;
    }
    free(x);
    return 1;
}

/* As `project` of the first layer would leave the scratch, as far as attention reads it. */
static void recall_first_layer(const Decoder *d, const FirstLayer *first, const int64_t *rows, int64_t count,
                               Scratch *s) {
    const int64_t width = d->width, bytes = width * sizeof(float), gate_width = d->layers->gate.outputs;
    for (int64_t c = 0; c < count; c++) {
        const float *entry = first->entries + first->entry_of[rows[c]] * 4 * width;
        memcpy(s->qkv + c * 3 * width, entry, 3 * bytes);
        if (d->gate_out >= 0) memcpy(s->gates + c * gate_width + d->gate_out * width, entry + 3 * width, bytes);
    }
}

FAST static void decode_chunk(const Decoder *d, const States *states, const FirstLayer *first, const int64_t *rows,
                              int64_t count, const Cache *cache, int64_t placed, Scratch *s, float *logits,
                              float *new_keys, float *new_values) {
    const int64_t width = d->width, bytes = width * sizeof(float);
    for (int64_t c = 0; c < count; c++) memcpy(s->x + c * width, states->vector + rows[c] * width, bytes);
    if (first) /* the first layer sees the item without its relations */
        recall_first_layer(d, first, rows, count, s);
    else
        project(d, d->layers, s->x, count, s->normed, s->gates, s->qkv, s->bytes);
    if (d->relations) {
        const Linear *out = &d->relations->out;
        for (int64_t c = 0; c < count; c++)
            relations(d->relations, states->pair_features + rows[c] * d->pair_width, &s->above,
                      s->wide + c * out->inputs);
        linear(out, s->wide, out->inputs, count, s->x, 1, s->bytes);
    }
    for (int64_t at = 0; at < d->layer_count; at++) {
        const Layer *layer = d->layers + at;
        if (at) project(d, layer, s->x, count, s->normed, s->gates, s->qkv, s->bytes);
        for (int64_t c = 0; c < count; c++) {
            const float *query = s->qkv + c * 3 * width, *key = query + width, *value = key + width;
            float *out = s->normed + c * width;
            attend(d, layer, query, key, value, cache->keys + at * width, cache->values + at * width, placed, out);
            gate(out, s->gates + c * layer->gate.outputs, d->gate_out, width);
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

FAST int score(const Decoder *d, const States *states, const FirstLayer *first, const int64_t *rows, int64_t count,
               const Cache *cache, int64_t placed, float *logits, float *new_keys, float *new_values) {
    const int64_t width = d->width, stride = d->layer_count * width;
    const Relations *r = d->relations;
    const int64_t widest = padded(d->hidden + (r ? r->out.inputs : 0) + width, DEPTH);
    const int64_t of_above = r ? placed * (r->decay_count + r->unit_count) + r->decay_count * r->numbers : 0;
    const int64_t floats = CHUNK * (9 * width + widest) + of_above;
    Scratch s = {.x = malloc(floats * sizeof(float) + CHUNK * widest)};
    if (!s.x) return 0;
    s.normed = s.x + CHUNK * width;
    s.gates = s.normed + CHUNK * width;
    s.qkv = s.gates + CHUNK * 4 * width;
    s.wide = s.qkv + CHUNK * 3 * width;
    s.bytes = (uint8_t *)(s.x + floats);
    if (r) {
        s.above = (Above){cache->pair_features, placed, d->pair_width, .weights = s.wide + CHUNK * widest};
        s.above.units = s.above.weights + placed * r->decay_count;
        s.above.means = s.above.units + placed * r->unit_count;
        summarise_above(r, &s.above);
    }
    for (int64_t at = 0; at < count; at += CHUNK)
        decode_chunk(d, states, first, rows + at, smaller(count - at, CHUNK), cache, placed, &s,
                     logits + at * d->targets, new_keys + at * stride, new_values + at * stride);
    free(s.x);
    return 1;
}

EXPORTED int score_paths(const Decoder *d, const States *states, const int64_t *rows, int64_t paths, int64_t count,
                         const Cache *cache, int64_t placed, float *logits, const Cache *entries) {
    const int64_t stride = d->layer_count * d->width;
    for (int64_t path = 0; path < paths; path++) {
        const int64_t slot = path * placed, at = path * count;
        const Cache own = {cache->keys + slot * stride, cache->values + slot * stride,
                           cache->pair_features + slot * d->pair_width};
        if (!score(d, states, NULL, rows + at, count, &own, placed, logits + at * d->targets,
                   entries->keys + at * stride, entries->values + at * stride))
            return NO_MEMORY;
    }
    return DONE;
}
