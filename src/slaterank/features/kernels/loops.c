/* The kernels of reference.py, in portable C. Sums have a fixed order, so every processor gives the same bits. */
#include "loops.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#define INLINED __attribute__((always_inline)) static inline /* so that each clone has its own */
#define LANES 16             /* searches or sums that run side by side, so that none waits for the last one's result */
#define SMALLEST_WEIGHT 1e-3 /* as in reference.py */

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

INLINED float dot(const float *a, const float *b, int64_t size) {
    float sums[LANES] = {0}, total = 0;
    int64_t k = 0;
    for (; k + LANES <= size; k += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[k + lane] * b[k + lane];
    for (; k < size; k++) total += a[k] * b[k];
    for (int lane = 0; lane < 4; lane++) total += (sums[lane] + sums[lane + 8]) + (sums[lane + 4] + sums[lane + 12]);
    return total;
}

/* Look-ups: binary searches without branches, whose outcomes a processor could not predict. */

int find(const Array *arguments) {
    const int64_t *sorted = arguments[0].data, *wanted = arguments[1].data, size = arguments[0].rows;
    const int64_t count = arguments[1].rows * arguments[1].columns;
    int64_t *indexes = arguments[2].data;
    for (int64_t first = 0; first < count; first += LANES) {
        const int64_t lanes = smaller(count - first, LANES), *own = wanted + first;
        int64_t at[LANES] = {0};
        for (int64_t left = size; left > 1; left -= left / 2)
            for (int lane = 0; lane < lanes; lane++)
                at[lane] += (sorted[at[lane] + left / 2 - 1] < own[lane]) * (left / 2);
        for (int lane = 0; lane < lanes; lane++)
            indexes[first + lane] = size && sorted[at[lane]] == own[lane] ? at[lane] : -1;
    }
    return 1;
}

static void interpolate_lanes(const double *values, int64_t lanes, const double *knots, int64_t last, float *results) {
    const double step = 1.0 / last;
    int64_t starts[LANES] = {0};
    for (int64_t left = last; left > 1; left -= left / 2)
        for (int lane = 0; lane < lanes; lane++)
            starts[lane] += (knots[starts[lane] + left / 2] <= values[lane]) * (left / 2);
    for (int lane = 0; lane < lanes; lane++) {
        const int64_t at = starts[lane];
        const double value = values[lane], level = at * step, next_level = at + 1 < last ? (at + 1) * step : 1;
        const double slope = (next_level - level) / (knots[at + 1] - knots[at]);
        const double between = value <= knots[at] ? level : slope * (value - knots[at]) + level;
        results[lane] = value >= knots[last] ? 1 : between;
    }
}

int interpolate(const Array *arguments) {
    const int64_t *counts = arguments[2].data, rows = arguments[0].columns;
    for (int64_t feature = 0; feature < arguments[0].rows; feature++) {
        const double *values = (const double *)arguments[0].data + feature * rows;
        const double *knots = (const double *)arguments[1].data + feature * arguments[1].columns;
        float *results = (float *)arguments[3].data + feature * rows;
        if (counts[feature] < 2)
            for (int64_t row = 0; row < rows; row++) results[row] = isnan(values[row]) ? NAN : 0.5f;
        else
            for (int64_t row = 0; row < rows; row += LANES)
                interpolate_lanes(values + row, smaller(rows - row, LANES), knots, counts[feature] - 1, results + row);
    }
    return 1;
}

int add_row_hashes(const Array *arguments) {
    const int64_t *columns = arguments[1].data;
    const uint64_t *multipliers = arguments[2].data;
    uint64_t *hashes = arguments[3].data;
    for (int64_t row = 0; row < arguments[0].rows; row++) {
        const int32_t *bits = (const int32_t *)arguments[0].data + row * arguments[0].columns;
        uint64_t hash = 0;
        for (int64_t k = 0; k < arguments[1].rows; k++) hash += bits[columns[k]] * multipliers[k];
        hashes[row] += hash;
    }
    return 1;
}

/* IEEE rounding to the nearest, without branches. NumPy converts one number at a time, at a tenth of the speed. */
VECTORISED int to_float16(const Array *arguments) {
    const uint32_t *floats = arguments[0].data, smallest_normal = 113u << 23, too_large = 143u << 23;
    uint16_t *halves = arguments[1].data;
    const int64_t count = arguments[0].rows * arguments[0].columns;
    for (int64_t at = 0; at < count; at++) {
        const uint32_t size = floats[at] & 0x7fffffff, sign = floats[at] >> 16 & 0x8000;
        union {
            uint32_t bits;
            float value;
        } shifted = {size};
        shifted.value += 0.5f; /* which leaves a tiny number's rounded digits in the lowest bits */
        const uint32_t tiny = shifted.bits - (126u << 23);
        const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        const uint32_t not_finite = size > 0x7f800000 ? 0x7e00 : 0x7c00;
        halves[at] = sign | (size < smallest_normal ? tiny : size < too_large ? normal : not_finite);
    }
    return 1;
}

/* A sum per id, in a hash table with open addressing. The id 0 is none, and marks a free place. */

typedef struct {
    int64_t id;
    double sum;
} Entry;

typedef struct {
    Entry *entries;
    int64_t size, room;
} Sums;

/* Empties the table, and sizes it for so many ids. 0 if memory ran out. */
static int clear(Sums *sums, int64_t ids) {
    for (sums->size = 4; sums->size < 2 * ids;) sums->size *= 2;
    if (sums->size > sums->room) {
        free(sums->entries);
        sums->entries = malloc((sums->room = sums->size) * sizeof(Entry));
    }
    if (sums->entries) memset(sums->entries, 0, sums->size * sizeof(Entry));
    return sums->entries != NULL;
}

/* The id's entry, or the free one that it would take. Ids are hashes already, but their lowest bit is always set. */
static inline Entry *entry_of(const Sums *sums, int64_t id) {
    int64_t at = (id >> 1) & (sums->size - 1);
    while (sums->entries[at].id && sums->entries[at].id != id) at = (at + 1) & (sums->size - 1);
    return sums->entries + at;
}

static inline void add(Sums *sums, const int64_t *ids, int64_t count, double weight) {
    for (int64_t k = 0; k < count; k++) {
        if (!ids[k]) continue;
        Entry *entry = entry_of(sums, ids[k]);
        *entry = (Entry){ids[k], entry->sum + weight};
    }
}

/* An item relative to its page. */

static double sum_of(const double *weights, int64_t count) {
    double total = 0;
    for (int64_t row = 0; row < count; row++) total += weights[row];
    return total;
}

static inline double others_weight(double total, double own) {
    return total - own > SMALLEST_WEIGHT ? total - own : SMALLEST_WEIGHT;
}

/* Eight floats that the compiler keeps in vector registers. A comparison of them gives a mask of all ones or zeros. */
#define EIGHT 8
typedef float Floats __attribute__((vector_size(4 * EIGHT)));
typedef int32_t Masks __attribute__((vector_size(4 * EIGHT)));

/* It compares all pairs, which on pages of up to a thousand rows is faster than a sort. NaN is never above or below. */
INLINED void rank_one_page(const float *numbers, const float *weights, int64_t count, float *ranks) {
    float total = 1e-9f;
    for (int64_t row = 0; row < count; row++) total += isnan(numbers[row]) ? 0 : weights[row];
    for (int64_t first = 0; first < count; first += EIGHT) {
        const int64_t rows = smaller(count - first, EIGHT);
        Floats own = {0}, above = {0}, below = {0};
        for (int64_t row = 0; row < rows; row++) own[row] = numbers[first + row];
        for (int64_t other = 0; other < count; other++) {
            const Masks weight = (Masks)(weights[other] - (Floats){0});
            above += (Floats)(weight & (own > numbers[other]));
            below += (Floats)(weight & (own < numbers[other]));
        }
        const Floats shares = (above - below) / total;
        for (int64_t row = 0; row < rows; row++) ranks[first + row] = shares[row];
    }
}

/* The result is [n][rows], as the numbers are. */
VECTORISED int page_ranks(const Array *arguments) {
    const float *numbers = arguments[0].data, *weights = arguments[2].data;
    const int64_t *lengths = arguments[1].data;
    float *ranks = arguments[3].data;
    for (int64_t feature = 0; feature < arguments[0].rows; feature++)
        for (int64_t page = 0, top = 0; page < arguments[1].rows; top += lengths[page++]) {
            const int64_t at = feature * arguments[0].columns + top;
            rank_one_page(numbers + at, weights + top, lengths[page], ranks + at);
        }
    return 1;
}

int shared_share(const Array *arguments) {
    const int64_t *ids = arguments[0].data, *lengths = arguments[1].data, width = arguments[0].columns;
    const double *weights = arguments[2].data;
    float *shares = arguments[3].data;
    Sums holders = {0};
    for (int64_t page = 0, top = 0; page < arguments[1].rows; top += lengths[page++]) {
        const int64_t end = top + lengths[page];
        const double total = sum_of(weights + top, lengths[page]);
        if (!clear(&holders, lengths[page] * width)) return 0;
        for (int64_t row = top; row < end; row++) add(&holders, ids + row * width, width, weights[row]);
        for (int64_t row = top; row < end; row++) {
            double others = 0;
            int64_t given = 0;
            for (const int64_t *id = ids + row * width; id < ids + (row + 1) * width; id++) {
                if (!*id) continue;
                others += entry_of(&holders, *id)->sum - weights[row];
                given++;
            }
            const double mean = others / larger(given, 1);
            shares[row] = mean > 1e-9 ? sqrt(mean / others_weight(total, weights[row])) : 0;
        }
    }
    free(holders.entries);
    return 1;
}

/* The factor that makes a vector's length 1, or 0 if its last column flags it as missing. */
static inline float unit_scale(const float *vector, int64_t width, float squared_norm) {
    return (1 - vector[width - 1]) / sqrtf(squared_norm + 1e-6f);
}

VECTORISED int mean_cosine(const Array *arguments) {
    const float *vectors = arguments[0].data;
    const int64_t *lengths = arguments[1].data, width = arguments[0].columns;
    const double *weights = arguments[2].data;
    float *cosines = arguments[3].data, *squared_norms = cosines; /* each is read before its place is written */
    float *restrict pooled = malloc(width * sizeof *pooled);
    if (!pooled) return 0;
    for (int64_t page = 0, top = 0; page < arguments[1].rows; top += lengths[page++]) {
        const int64_t end = top + lengths[page];
        const double total = sum_of(weights + top, lengths[page]);
        memset(pooled, 0, width * sizeof *pooled);
        for (int64_t row = top; row < end; row++) {
            const float *own = vectors + row * width;
            squared_norms[row] = dot(own, own, width);
            const float share = unit_scale(own, width, squared_norms[row]) * weights[row];
            for (int64_t k = 0; k < width; k++) pooled[k] += share * own[k];
        }
        for (int64_t row = top; row < end; row++) {
            const float *own = vectors + row * width, scale = unit_scale(own, width, squared_norms[row]);
            const float with_others = scale * (dot(own, pooled, width) - scale * weights[row] * squared_norms[row]);
            cosines[row] = lengths[page] > 1 ? with_others / others_weight(total, weights[row]) : 0;
        }
    }
    free(pooled);
    return 1;
}

/* An item against a history. */

/* As in NumPy, -1 is the last row. */
static inline int64_t start_of(const Array *catalogue, int64_t row) {
    return (row < 0 ? row + catalogue->rows : row) * catalogue->columns;
}

int history_overlap(const Array *arguments) {
    const Array *catalogue = arguments + 1;
    const int64_t *ids = arguments[0].data, width = arguments[0].columns, *listed = catalogue->data;
    const int64_t *past_rows = arguments[2].data, longest = arguments[2].columns;
    const int64_t *of_row = arguments[3].data, *lengths = arguments[4].data;
    float *overlaps = arguments[5].data;
    Sums past = {0};
    for (int64_t row = 0; row < arguments[0].rows; row++) {
        if (!row || of_row[row] != of_row[row - 1]) {
            if (!clear(&past, longest * catalogue->columns)) return 0;
            for (int64_t j = 0; j < longest; j++)
                add(&past, listed + start_of(catalogue, past_rows[of_row[row] * longest + j]), catalogue->columns, 1);
        }
        double given = 0, matched = 0, matches = 0;
        for (const int64_t *id = ids + row * width; id < ids + (row + 1) * width; id++) {
            if (!*id) continue;
            const double count = entry_of(&past, *id)->sum;
            given += 1;
            matched += count > 0;
            matches += count;
        }
        overlaps[2 * row] = given ? matched / given : 0;
        overlaps[2 * row + 1] = given ? sqrt(matches / given / larger(lengths[row], 1)) : 0;
    }
    free(past.entries);
    return 1;
}

VECTORISED int history_cosines(const Array *arguments) {
    const Array *catalogue = arguments + 1;
    const float *vectors = arguments[0].data, *listed = catalogue->data;
    const int64_t *of_row = arguments[3].data, width = catalogue->columns, longest = arguments[2].columns;
    float *results = arguments[4].data, *squared_norms = malloc(longest * sizeof *squared_norms);
    if (!squared_norms) return 0;
    for (int64_t row = 0; row < arguments[0].rows; row++) {
        const int64_t *past_rows = (const int64_t *)arguments[2].data + of_row[row] * longest;
        const float *own = vectors + row * width, own_squared_norm = dot(own, own, width);
        const int is_new_history = !row || of_row[row] != of_row[row - 1];
        float total = 0, best = -1, newest = 0;
        int64_t known = 0;
        for (int64_t j = 0; j < longest; j++) {
            const float *past = listed + start_of(catalogue, past_rows[j]);
            if (past[width - 1]) continue;
            if (is_new_history) squared_norms[j] = dot(past, past, width);
            if (own[width - 1]) continue;
            const float cosine = dot(own, past, width) / sqrtf(squared_norms[j] * own_squared_norm + 1e-6f);
            total += cosine;
            best = cosine > best ? cosine : best;
            newest = j ? newest : cosine;
            known++;
        }
        results[3 * row] = total / larger(known, 1);
        results[3 * row + 1] = known ? best : 0;
        results[3 * row + 2] = newest;
    }
    free(squared_norms);
    return 1;
}
