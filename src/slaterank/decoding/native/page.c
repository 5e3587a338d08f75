/* The greedy search for one page. It mirrors `GreedySearch.run` in decode.py, with shortlist.py and rules/forms.py.
 *
 * Between two steps of the network, NumPy's calls on 100 candidates take nearly as long as the steps themselves.
 */
#include <float.h>

#include "native.h"

#define NOT_ALLOWED -DBL_MAX /* the module is compiled without infinities */
#define FIRST_LAYER_ROWS 12   /* that share one pass over its weights */

typedef struct {
    const Scorer *scorer;
    const Page *page;
    int64_t targets, slot, has_estimates, is_shortlist, tried_count;
    int64_t *tried, *counts;
    double *severity, *values;
    float *average, *deviation, *pair_logits, *logits, *changes;
    uint8_t *is_free, *is_allowed;
    FirstLayer first_layer;
} Search;

static void add_slots(Search *s, const Rule *rule, double weight) {
    const Page *page = s->page;
    int has_member = 0;
    for (int64_t c = 0; c < page->candidates; c++) has_member |= rule->keys[c] && s->is_free[c] && !page->is_pinned[c];
    for (int64_t c = 0; c < page->candidates; c++)
        s->severity[c] += weight * (rule->per_slot[s->slot] ? has_member && !rule->keys[c] : rule->keys[c] != 0);
}

static void add_at_least(Search *s, const Rule *rule, double weight) {
    const Page *page = s->page;
    const int64_t top = smaller(rule->span, page->size);
    if (s->slot >= top) return;
    int64_t lacking = rule->amount;
    for (int64_t above = 0; above < s->slot; above++) lacking -= rule->keys[page->placed[above]] != 0;
    const int is_due = lacking > rule->per_slot[s->slot], ends_short = s->slot == top - 1 && rule->amount > top;
    for (int64_t c = 0; c < page->candidates; c++)
        s->severity[c] += weight * (ends_short || (is_due && !rule->keys[c]));
}

static void add_at_most(Search *s, const Rule *rule, double weight) {
    const Page *page = s->page;
    memset(s->counts, 0, rule->key_count * sizeof *s->counts);
    for (int64_t above = s->slot - smaller(s->slot, rule->span - 1); above < s->slot; above++)
        for (int64_t k = 0; k < rule->key_width; k++)
            s->counts[rule->keys[page->placed[above] * rule->key_width + k]]++;
    s->counts[0] = 0;
    for (int64_t c = 0; c < page->candidates; c++) {
        int is_full = 0;
        for (int64_t k = 0; k < rule->key_width; k++)
            is_full |= s->counts[rule->keys[c * rule->key_width + k]] >= rule->amount;
        s->severity[c] += weight * is_full;
    }
}

/* Allows those who break no rule or, if all do, the least important ones. Gives their number. */
static int64_t mask(Search *s) {
    const Page *page = s->page;
    const int64_t pinned = page->pins[s->slot];
    memset(s->severity, 0, page->candidates * sizeof *s->severity);
    for (int64_t at = 0; at < page->rule_count; at++) {
        const Rule *rule = page->rules + at;
        const double weight = ldexp(1, -at); /* breaking a rule is worse than breaking all later ones */
        if (rule->form == SLOTS) add_slots(s, rule, weight);
        if (rule->form == AT_LEAST) add_at_least(s, rule, weight);
        if (rule->form == AT_MOST) add_at_most(s, rule, weight);
    }
    double least = DBL_MAX;
    for (int64_t c = 0; c < page->candidates; c++) {
        s->is_allowed[c] = pinned < 0 ? s->is_free[c] && !page->is_pinned[c] : c == pinned;
        if (s->is_allowed[c]) least = fmin(least, s->severity[c]);
    }
    int64_t count = 0;
    for (int64_t c = 0; c < page->candidates; c++) count += s->is_allowed[c] &= s->severity[c] <= least;
    return count;
}

static void look_up_pair_logits(Search *s) {
    const Scorer *scorer = s->scorer;
    const Page *page = s->page;
    const int64_t columns = scorer->table_count + scorer->repeat_count;
    const int64_t reach = smaller(scorer->reach, s->slot);
    memset(s->pair_logits, 0, page->candidates * s->targets * sizeof(float));
    for (int64_t at = 0; at < scorer->table_count; at++)
        for (int64_t distance = 0; distance < reach; distance++) {
            const PairTable *table = scorer->tables + at;
            const int64_t above = page->categories[page->placed[s->slot - 1 - distance] * columns + at];
            const float *row = table->logits + (distance * table->size + above) * table->size * s->targets;
            for (int64_t c = 0; c < page->candidates; c++)
                for (int64_t t = 0; t < s->targets; t++)
                    s->pair_logits[c * s->targets + t] += row[page->categories[c * columns + at] * s->targets + t];
        }
    for (int64_t at = 0; at < scorer->repeat_count; at++) {
        const int64_t *keys = page->categories + scorer->table_count + at;
        for (int64_t c = 0; c < page->candidates; c++) {
            int64_t pattern = 0;
            for (int64_t distance = 0; distance < reach && keys[c * columns]; distance++)
                pattern |= (keys[page->placed[s->slot - 1 - distance] * columns] == keys[c * columns]) << distance;
            for (int64_t t = 0; t < s->targets; t++)
                s->pair_logits[c * s->targets + t] += scorer->repeats[((at << scorer->reach) + pattern) * s->targets + t];
        }
    }
}

/* Of candidate c in this slot, from its logits without the pair effects. */
static double value_of(const Search *s, int64_t c, const float *logits) {
    const Scorer *scorer = s->scorer;
    if (!s->is_allowed[c]) return NOT_ALLOWED;
    const double *bias = scorer->position_logits + smaller(s->slot, scorer->bias_slots - 1) * s->targets;
    const double examined = scorer->examination[smaller(s->slot, scorer->examined_slots - 1)];
    double probabilities[s->targets], value = 0;
    for (int64_t t = 0; t < s->targets; t++) {
        const float logit = logits[t] + s->pair_logits[c * s->targets + t];
        const double given = scorer->parents[t] < 0 ? examined : probabilities[scorer->parents[t]];
        probabilities[t] = given / (1 + exp(fmin(-bias[t] - logit, scorer->logit_clip)));
        value += probabilities[t] * s->page->value_weights[c * s->targets + t];
    }
    return value;
}

static void estimate(const Search *s, int64_t c, float *logits) {
    for (int64_t t = 0; t < s->targets; t++)
        logits[t] = s->average[c * s->targets + t] + s->deviation[c * s->targets + t];
}

static int by_size(const void *a, const void *b) {
    const float first = *(const float *)a, second = *(const float *)b;
    return (first > second) - (first < second);
}

/* The candidates with the highest estimated values, best first. */
static void choose_shortlist(Search *s) {
    const int64_t size = s->page->shortlist;
    for (int64_t at = 0; at < s->page->candidates * s->targets; at++) s->deviation[at] *= (float)s->scorer->decay;
    for (int64_t c = 0; c < s->page->candidates; c++) {
        estimate(s, c, s->logits);
        s->values[c] = value_of(s, c, s->logits);
        int64_t at = smaller(c, size);
        for (; at && s->values[s->tried[at - 1]] < s->values[c]; at--) s->tried[at] = s->tried[at - 1];
        s->tried[at] = c;
    }
    s->tried_count = size;
}

/* All who are left, a shortlist, or just the pinned item. */
static void choose_whom_to_score(Search *s, int64_t allowed_count) {
    const Page *page = s->page;
    const int is_last_decoded = s->slot == page->depth - 1 && s->slot < page->size - 1;
    const int is_forced = page->has_pins && allowed_count == 1 && !is_last_decoded;
    const int may_shortlist = s->has_estimates && 0 < page->shortlist && page->shortlist < page->candidates - s->slot;
    s->is_shortlist = !is_forced && may_shortlist && s->slot < page->depth;
    if (s->is_shortlist) return choose_shortlist(s);
    s->tried_count = 0;
    for (int64_t c = 0; c < page->candidates; c++)
        if (is_forced ? s->is_allowed[c] : s->is_free[c]) s->tried[s->tried_count++] = c;
}

/* How many of the shortlist could beat the best of its favourites, which have been scored. A candidate may exceed its
 * estimate by the largest factor that a favourite did, and by the headroom. */
static int64_t count_contenders(const Search *s) {
    double best = 0, rise = 1;
    for (int64_t at = 0; at < s->scorer->favourites; at++) {
        const double estimated = s->values[s->tried[at]],
                     value = value_of(s, s->tried[at], s->logits + at * s->targets);
        if (estimated <= 0 || value <= 0) return s->tried_count; /* factors mean nothing here */
        best = fmax(best, value);
        rise = fmax(rise, value / estimated);
    }
    int64_t count = s->scorer->favourites;
    while (count < s->tried_count && s->values[s->tried[count]] >= best / rise / s->scorer->headroom) count++;
    return smaller(padded(count, s->scorer->favourites), s->tried_count);
}

/* Of the candidates that lack their first layer, the one with the highest estimated value. Below 0 if there is none. */
static int64_t most_promising_without_first_layer(const Search *s, const int64_t *taken, int64_t taken_count) {
    int64_t best = -1;
    for (int64_t c = 0; c < s->page->candidates; c++) {
        if (!s->is_allowed[c] || s->first_layer.entry_of[c] >= 0 || (best >= 0 && s->values[c] <= s->values[best]))
            continue;
        int is_taken = 0;
        for (int64_t at = 0; at < taken_count; at++) is_taken |= taken[at] == c;
        if (!is_taken) best = c;
    }
    return best;
}

/* Most candidates never reach a shortlist, so the first layer is computed on demand. 0 if memory ran out. */
static int ensure_first_layer(Search *s, const Decoder *d, const States *states, const int64_t *rows, int64_t count) {
    for (int64_t at = 0; at < count;) {
        int64_t batch[CHUNK], size = 0;
        for (; at < count && size < CHUNK; at++)
            if (s->first_layer.entry_of[rows[at]] < 0) batch[size++] = rows[at];
        if (!size) continue;
        while (s->is_shortlist && size < FIRST_LAYER_ROWS &&
               (batch[size] = most_promising_without_first_layer(s, batch, size)) >= 0)
            size++;
        if (!add_first_layer(d, states, batch, size, &s->first_layer)) return 0;
    }
    return 1;
}

/* Scores the tried candidates from `start` to `stop`. 0 if memory ran out. */
static int score_some(Search *s, const Decoder *d, const States *states, const Cache *cache, const Cache *entries,
                      int64_t start, int64_t stop) {
    const int64_t offset = start * d->layer_count * d->width, *rows = s->tried + start;
    return ensure_first_layer(s, d, states, rows, stop - start) &&
           score(d, states, &s->first_layer, rows, stop - start, cache, s->slot, s->logits + start * s->targets,
                 entries->keys + offset, entries->values + offset);
}

/* 0 if memory ran out. */
static int score_tried(Search *s, const Decoder *d, const States *states, const Cache *cache, const Cache *entries) {
    const int64_t first = s->is_shortlist ? smaller(s->scorer->favourites, s->tried_count) : s->tried_count;
    if (!score_some(s, d, states, cache, entries, 0, first)) return 0;
    if (first < s->tried_count) s->tried_count = count_contenders(s);
    return first == s->tried_count || score_some(s, d, states, cache, entries, first, s->tried_count);
}

static void update_estimates(Search *s) {
    const int64_t count = s->tried_count, targets = s->targets;
    if (count == s->page->candidates - s->slot) {
        for (int64_t at = 0; at < count; at++)
            memcpy(s->average + s->tried[at] * targets, s->logits + at * targets, targets * sizeof(float));
        memset(s->deviation, 0, s->page->candidates * targets * sizeof(float));
        s->has_estimates = 1;
        return;
    }
    for (int64_t t = 0; count > 1 && t < targets; t++) {
        for (int64_t at = 0; at < count; at++)
            s->changes[at] = s->logits[at * targets + t] - s->average[s->tried[at] * targets + t];
        qsort(s->changes, count, sizeof *s->changes, by_size);
        for (int64_t c = 0; c < s->page->candidates; c++) s->average[c * targets + t] += s->changes[count / 2];
        for (int64_t at = 0; at < count; at++) {
            const int64_t cell = s->tried[at] * targets + t;
            const float own_change = s->logits[at * targets + t] - s->average[cell];
            s->average[cell] += s->scorer->lasting_share * own_change;
            s->deviation[cell] = (1 - s->scorer->lasting_share) * own_change;
        }
    }
}

/* The best among those tried. Ties go to the earliest candidate, which has the smaller id. */
static int64_t pick(Search *s) {
    double top = NOT_ALLOWED;
    for (int64_t at = 0; at < s->tried_count; at++)
        top = fmax(top, s->values[at] = value_of(s, s->tried[at], s->logits + at * s->targets));
    int64_t best = -1;
    for (int64_t at = 0; at < s->tried_count; at++)
        if (s->values[at] >= top - s->scorer->tie * fabs(top) && (best < 0 || s->tried[at] < s->tried[best])) best = at;
    return best < 0 ? 0 : best; /* none is best if the values are not finite, which the caller reports */
}

static void append(Search *s, int64_t at) {
    const int64_t c = s->tried[at];
    s->page->placed[s->slot] = c;
    s->page->severity[s->slot] = s->severity[c];
    s->is_free[c] = 0;
    for (int64_t t = 0; t < s->targets; t++)
        s->page->logits[s->slot * s->targets + t] = s->logits[at * s->targets + t] + s->pair_logits[c * s->targets + t];
}

static int fill_slots(Search *s, const Decoder *d, const States *states, const Cache *cache, const Cache *entries) {
    const int64_t stride = d->layer_count * d->width;
    for (; s->slot < s->page->size; s->slot++) {
        const int64_t slot = s->slot, allowed_count = mask(s);
        look_up_pair_logits(s);
        choose_whom_to_score(s, allowed_count);
        if (slot >= s->page->depth) {
            for (int64_t at = 0; at < s->tried_count; at++) estimate(s, s->tried[at], s->logits + at * s->targets);
            append(s, pick(s));
            continue;
        }
        if (!score_tried(s, d, states, cache, entries)) return 0;
        update_estimates(s);
        const int64_t at = pick(s);
        append(s, at);
        memcpy(cache->keys + slot * stride, entries->keys + at * stride, stride * sizeof(float));
        memcpy(cache->values + slot * stride, entries->values + at * stride, stride * sizeof(float));
        memcpy(cache->pair_features + slot * d->pair_width, states->pair_features + s->tried[at] * d->pair_width,
               d->pair_width * sizeof(float));
    }
    return 1;
}

EXPORTED int fill_page(const Decoder *d, const Scorer *scorer, const States *states, const Page *page) {
    const int64_t count = page->candidates, cells = count * d->targets, stride = d->layer_count * d->width;
    const int64_t decoded = smaller(page->size, page->depth);
    int64_t keys = 0;
    for (int64_t at = 0; at < page->rule_count; at++) {
        const int64_t form = page->rules[at].form;
        if (form != SLOTS && form != AT_LEAST && form != AT_MOST) return UNKNOWN_FORM;
        keys += page->rules[at].key_count;
    }
    int64_t *indexes = malloc((2 * count + keys) * sizeof *indexes);
    double *doubles = malloc(2 * count * sizeof *doubles);
    float *floats = calloc(5 * cells, sizeof *floats);
    float *cached = malloc((2 * (decoded + count) * stride + decoded * d->pair_width) * sizeof *cached);
    float *projected = malloc(4 * count * d->width * sizeof *projected);
    uint8_t *flags = malloc(2 * count);
    int is_done = 0;
    if (indexes && doubles && floats && cached && projected && flags) {
        Search s = {.scorer = scorer,
                    .page = page,
                    .targets = d->targets,
                    .has_estimates = d->residual,
                    .tried = indexes,
                    .first_layer = {projected, memset(indexes + count, -1, count * sizeof *indexes), 0},
                    .counts = indexes + 2 * count,
                    .severity = doubles,
                    .values = doubles + count,
                    .average = floats,
                    .deviation = floats + cells,
                    .pair_logits = floats + 2 * cells,
                    .logits = floats + 3 * cells,
                    .changes = floats + 4 * cells,
                    .is_free = memset(flags, 1, count),
                    .is_allowed = flags + count};
        const Cache entries = {cached, cached + count * stride, NULL};
        float *placed = cached + 2 * count * stride;
        const Cache cache = {placed, placed + decoded * stride, placed + 2 * decoded * stride};
        if (d->residual) memcpy(s.average, states->pointwise, cells * sizeof(float));
        is_done = fill_slots(&s, d, states, &cache, &entries);
    }
    free(indexes);
    free(doubles);
    free(floats);
    free(cached);
    free(projected);
    free(flags);
    return is_done ? DONE : NO_MEMORY;
}
