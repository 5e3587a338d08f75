/* What the parts of the compiled module share. It needs x86 with AVX2, and does not build elsewhere. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "contract.h"

#define FAST __attribute__((target("avx2,fma")))
#define EXPORTED __attribute__((visibility("default")))
#define CHUNK 48 /* rows at a time; it keeps the activations in the cache */

/* linear.c. y[count][outputs] = x W + b for up to CHUNK rows of x, which are `stride` apart. With `adds`, y += that.
 * `bytes` has room for CHUNK rows of padded(inputs, 8). */
void linear(const Linear *layer, const float *x, int64_t stride, int64_t count, float *y, int adds, uint8_t *bytes);

/* The first layer's query, key, value and output gate, of those candidates that have needed them so far. */
typedef struct {
    float *entries;    /* [count][4 width] */
    int64_t *entry_of; /* per candidate, or below 0 */
    int64_t count;
} FirstLayer;

/* decoder.c. Adds 1 to CHUNK candidates `rows` to `first`. 0 if memory ran out. */
int add_first_layer(const Decoder *d, const States *states, const int64_t *rows, int64_t count, FirstLayer *first);

/* decoder.c. Candidates `rows` below `placed` items -> their logits and cache entries. 0 if memory ran out.
 * `first` has them all, or is NULL. */
int score(const Decoder *d, const States *states, const FirstLayer *first, const int64_t *rows, int64_t count,
          const Cache *cache, int64_t placed, float *logits, float *new_keys, float *new_values);

static inline int64_t padded(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Within 1e-5 of expf, in a form that the compiler vectorises. */
FAST static inline float exponential(float x) {
    const float power = fmaxf(fminf(x, 80.0f), -80.0f) * 1.44269504f, whole = floorf(power), part = power - whole;
    const union {
        int32_t bits;
        float value;
    } scale = {((int32_t)whole + 127) << 23};
    const float tail = 0.24144276f + part * (0.05201146f + part * 0.01353417f);
    return scale.value * (1.0000026f + part * (0.69300383f + part * tail));
}

FAST static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

FAST static inline void silu(float *restrict x, int64_t size) {
    for (int64_t k = 0; k < size; k++) x[k] /= 1 + exponential(-x[k]);
}

FAST static inline float dot(const float *a, const float *b, int64_t size) {
    __m256 first = _mm256_setzero_ps(), second = first; /* two sums, which hides the latency of each */
    int64_t k = 0;
    for (; k + 16 <= size; k += 16) {
        first = _mm256_fmadd_ps(_mm256_loadu_ps(a + k), _mm256_loadu_ps(b + k), first);
        second = _mm256_fmadd_ps(_mm256_loadu_ps(a + k + 8), _mm256_loadu_ps(b + k + 8), second);
    }
    const __m256 both = first + second;
    __m128 four = _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
    four += _mm_movehl_ps(four, four);
    float sum = four[0] + four[1];
    for (int left = size % 16; left; left--, k++) sum += a[k] * b[k];
    return sum;
}

FAST static inline void add_scaled(float *restrict total, const float *restrict x, float factor, int64_t size) {
    for (int64_t k = 0; k < size; k++) total[k] += factor * x[k];
}

FAST static inline void layer_norm(const Norm *norm, const float *restrict x, int64_t count, int64_t width,
                                   float *restrict y) {
    for (; count--; x += width, y += width) {
        float mean = 0;
        for (int64_t k = 0; k < width; k++) mean += x[k];
        mean /= width;
        for (int64_t k = 0; k < width; k++) y[k] = x[k] - mean;
        const float factor = 1 / sqrtf(dot(y, y, width) / width + norm->epsilon);
        for (int64_t k = 0; k < width; k++) y[k] = y[k] * factor * norm->weight[k] + norm->bias[k];
    }
}
