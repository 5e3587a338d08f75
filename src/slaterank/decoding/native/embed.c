/* From encoded arrays to embedded rows. It mirrors `Network.embed`, with nn/embedder.py. */
#include "native.h"

#define MISSING 0       /* the id of padding, whose embedding is zeros */
#define DENSE_CLIP 5.0f /* as in nn/embedder.py */

enum { RAMPS, DENSE, BUCKET, CATEGORY, TAGS, HISTORY };

/* `size` columns of one input array from `start`, embedded to `width`. */
typedef struct {
    int64_t form, start, size, width, bins;
    const float *table, *query_weight, *query_bias, *recency;
} Field;

typedef struct {
    int64_t numbers, ids, dense, keys, width; /* the columns of each input array, and of an embedded row */
    int64_t field_count, rank_column;         /* -1 without an upstream rank */
    const Field *fields;
    const float *centre, *gain, *energy_factors, *rank_slopes;
    const int64_t *number_columns, *vector_starts; /* of what is compared with the items above */
} Embedder;

/* These two are `Inputs` and `Embedded`. */
typedef struct {
    const float *numbers;
    const int32_t *ids;
    const float *dense, *keys;
} Inputs;

typedef struct {
    float *row, *pair_features, *rank_logits;
} Embedded;

FAST static inline float clamp(float x, float limit) { return fminf(fmaxf(x, -limit), limit); }

FAST static void ramps(float number, int bins, float *out) {
    for (int bin = 0; bin < bins; bin++) out[bin] = number < 0 ? 0 : clamp(2 * bins * number - (2 * bin + 1), 1);
    out[bins] = number < 0;
}

FAST static void standardise(const Embedder *e, const Field *field, const float *dense, float *restrict out) {
    for (int64_t k = 0, at = field->start; k < field->width; k++, at++)
        out[k] = clamp((dense[at] - e->centre[at]) * e->gain[at], DENSE_CLIP);
}

FAST static void pool_tags(const Field *field, const int32_t *ids, float *out) {
    int64_t count = 0;
    for (int64_t j = 0; j < field->size; j++) count += ids[j] != MISSING;
    memset(out, 0, field->width * sizeof *out);
    for (int64_t j = 0; j < field->size; j++)
        if (ids[j] != MISSING) add_scaled(out, field->table + ids[j] * field->width, 1 / sqrtf(count), field->width);
}

FAST static void attend_to_history(const Field *field, int32_t item_id, const int32_t *ids, float *out) {
    const int64_t dim = field->width / 2;
    const float *item = field->table + item_id * dim;
    float *query = out + dim, scores[field->size], highest = -1e30f, total = 0;
    for (int64_t k = 0; k < dim; k++) query[k] = dot(item, field->query_weight + k * dim, dim) + field->query_bias[k];
    for (int64_t j = 0; j < field->size; j++)
        if (ids[j] != MISSING)
            highest = fmaxf(highest, scores[j] = dot(query, field->table + ids[j] * dim, dim) + field->recency[j]);
    for (int64_t j = 0; j < field->size; j++)
        if (ids[j] != MISSING) total += scores[j] = exponential(scores[j] - highest);
    memset(out, 0, dim * sizeof *out);
    for (int64_t j = 0; j < field->size; j++)
        if (ids[j] != MISSING) add_scaled(out, field->table + ids[j] * dim, scores[j] / total, dim);
    for (int64_t k = 0; k < dim; k++) out[dim + k] = out[k] * item[k] * sqrtf(dim);
}

static inline int64_t bucket_of(float number, int64_t bins) {
    return number < 0 ? bins : smaller((int64_t)(number * bins), bins - 1);
}

FAST static void embed_field(const Embedder *e, const Field *field, const Inputs *own, float *out) {
    const int64_t start = field->start, width = field->width;
    switch (field->form) {
    case RAMPS:
        ramps(own->numbers[start], width - 1, out);
        break;
    case DENSE:
        standardise(e, field, own->dense, out);
        break;
    case BUCKET:
        memcpy(out, field->table + bucket_of(own->numbers[start], field->bins) * width, width * sizeof *out);
        break;
    case CATEGORY:
        memcpy(out, field->table + own->ids[start] * width, width * sizeof *out);
        break;
    case TAGS:
        pool_tags(field, own->ids + start, out);
        break;
    case HISTORY:
        attend_to_history(field, own->ids[0], own->ids + start, out);
        break;
    }
}

/* Category keys, then centred numbers, then unit vectors. */
FAST static void pair_features(const Embedder *e, const Decoder *d, const Inputs *own, float *out) {
    for (int64_t k = 0; k < d->keys; k++) *out++ = own->keys[k];
    for (int64_t n = 0; n < d->numbers; n++) {
        const float number = own->numbers[e->number_columns[n]];
        *out++ = number < 0 ? 0 : 4 * number - 2;
    }
    for (int64_t v = 0; v < d->vector_count; out += d->vector_sizes[v++]) {
        const int64_t size = d->vector_sizes[v];
        const float *vector = own->dense + e->vector_starts[v];
        const float scale = (1 - vector[size - 1]) / fmaxf(sqrtf(dot(vector, vector, size)), 1e-12f);
        for (int64_t k = 0; k < size; k++) out[k] = vector[k] * scale;
    }
}

/* The pair features and rank logits start as zeros, and stay so where the network has none. */
EXPORTED FAST int embed(const Embedder *e, const Decoder *d, const Inputs *inputs, int64_t count,
                        const Embedded *embedded) {
    for (int64_t at = 0; at < count; at++) {
        const Inputs own = {inputs->numbers + at * e->numbers, inputs->ids + at * e->ids, inputs->dense + at * e->dense,
                            inputs->keys + at * e->keys};
        float *row = embedded->row + at * e->width, *out = row;
        for (const Field *field = e->fields; field < e->fields + e->field_count; out += field++->width)
            embed_field(e, field, &own, out);
        for (int64_t k = 0; k < e->width; k++) row[k] *= e->energy_factors[k];
        pair_features(e, d, &own, embedded->pair_features + at * d->pair_width);
        for (int64_t t = 0; e->rank_column >= 0 && t < d->targets; t++)
            embedded->rank_logits[at * d->targets + t] = fmaxf(own.numbers[e->rank_column] - 1, 0) * e->rank_slopes[t];
    }
    return 1;
}
