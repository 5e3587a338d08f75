/* From embedded rows to item states. It mirrors `Network.item_states`, for the linear mixer. */
#include "native.h"

typedef struct {
    int64_t inputs, part_count, has_silu;
    const Linear *tokens, *mixers; /* per part of a row: its projection, and the mixer's weights for its tokens */
    Norm feed_norm, norm;          /* from here on, the pointwise head */
    Linear feed_in, feed_out;
    const float *head_weight, *head_bias;
} Tokenizer;

typedef struct {
    float *tokens, *normed, *gates, *qkv;
    uint8_t *bytes;
} Scratch;

/* As a request's context does, which then needs one token and not one per candidate. */
static int is_same_in_all_rows(const float *x, int64_t size, int64_t stride, int64_t count) {
    for (int64_t row = 1; row < count; row++)
        if (memcmp(x, x + row * stride, size * sizeof *x)) return 0;
    return 1;
}

FAST static void mix_tokens(const Tokenizer *t, const float *x, int64_t count, int64_t width, Scratch *s,
                            float *vectors) {
    memset(vectors, 0, count * width * sizeof *vectors);
    for (int64_t part = 0; part < t->part_count; x += t->tokens[part++].inputs) {
        const Linear *tokens = t->tokens + part;
        const int is_shared = is_same_in_all_rows(x, tokens->inputs, t->inputs, count);
        const int64_t rows = is_shared ? 1 : count;
        linear(tokens, x, t->inputs, rows, s->tokens, 0, s->bytes);
        if (t->has_silu) silu(s->tokens, rows * tokens->outputs);
        linear(t->mixers + part, s->tokens, tokens->outputs, rows, is_shared ? s->normed : vectors, !is_shared,
               s->bytes);
        for (int64_t row = 0; is_shared && row < count; row++) add_scaled(vectors + row * width, s->normed, 1, width);
    }
}

FAST static void add_pointwise(const Tokenizer *t, const Decoder *d, const float *vectors, int64_t count, Scratch *s,
                               float *logits) {
    const int64_t width = d->width;
    float *hidden = s->gates, *sum = s->qkv;
    layer_norm(&t->feed_norm, vectors, count, width, s->normed);
    linear(&t->feed_in, s->normed, width, count, hidden, 0, s->bytes);
    silu(hidden, count * width);
    memcpy(sum, vectors, count * width * sizeof *sum);
    linear(&t->feed_out, hidden, width, count, sum, 1, s->bytes);
    layer_norm(&t->norm, sum, count, width, s->normed);
    for (int64_t row = 0; row < count; row++)
        for (int64_t at = 0; at < d->targets; at++)
            logits[row * d->targets + at] +=
                dot(s->normed + row * width, t->head_weight + at * width, width) + t->head_bias[at];
}

FAST static void first_projections(const Decoder *d, const States *states, int64_t top, int64_t count, Scratch *s) {
    const int64_t width = d->width, size = width * sizeof(float), gates = d->layers->gate.outputs;
    project(d, d->layers, states->vector + top * width, count, s->normed, s->gates, s->qkv, s->bytes);
    for (int64_t row = 0, at = top * width; row < count; row++, at += width) {
        memcpy(states->query + at, s->qkv + 3 * row * width, size);
        memcpy(states->key + at, s->qkv + (3 * row + 1) * width, size);
        memcpy(states->value + at, s->qkv + (3 * row + 2) * width, size);
        if (d->gate_out >= 0) memcpy(states->out_gate + at, s->gates + row * gates + d->gate_out * width, size);
    }
}

/* x is [count][inputs]. The pointwise logits are added to what `states` holds. 0 if memory ran out. */
EXPORTED int item_states(const Tokenizer *t, const Decoder *d, const float *x, int64_t count, const States *states) {
    const int64_t width = d->width;
    int64_t widest = width;
    for (int64_t part = 0; part < t->part_count; part++)
        if (t->tokens[part].outputs > widest) widest = t->tokens[part].outputs;
    const int64_t floats = CHUNK * (widest + 8 * width);
    Scratch s = {.tokens = malloc(floats * sizeof(float) + CHUNK * padded(t->inputs + widest, 8))};
    if (!s.tokens) return 0;
    s.normed = s.tokens + CHUNK * widest;
    s.gates = s.normed + CHUNK * width;
    s.qkv = s.gates + CHUNK * 4 * width;
    s.bytes = (uint8_t *)(s.tokens + floats);
    for (int64_t top = 0; top < count; top += CHUNK) {
        const int64_t rows = smaller(count - top, CHUNK);
        mix_tokens(t, x + top * t->inputs, rows, width, &s, states->vector + top * width);
        first_projections(d, states, top, rows, &s);
        if (d->residual)
            add_pointwise(t, d, states->vector + top * width, rows, &s, states->pointwise + top * d->targets);
    }
    free(s.tokens);
    return 1;
}
