/* The int8 linear layer, with a kernel for AVX2 and one for VNNI.
 *
 * Weights have 7 bits with a scale per output, and activations 7 bits with a scale per row. With 7 bits, four products
 * fit in an int16, so AVX2 never saturates. The sums are exact integers, so both kernels give the same result.
 *
 * The weights of PANEL outputs are stored together, as [outputs / PANEL][inputs / 4][PANEL][4]. One pass computes SPAN
 * outputs. Outputs are padded to a multiple of SPAN, and inputs to one of DEPTH.
 */
#include "native.h"

#define TILE 4     /* rows that share one pass over the weights */
#define LEVELS 127 /* of an activation */
#define AHEAD 2048 /* bytes of weights that are prefetched. The processor's own prefetch stops at each page's end */
#define WIDE __attribute__((target("avx512f,avx512vnni")))

EXPORTED int best_kernel(void) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512f")) return VNNI;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? AVX2 : UNSUPPORTED;
}

static inline int32_t four_bytes(const uint8_t *bytes) {
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Adds eight activations of one row, times their weights w0 to w3, to the sums of the panel's two halves.
 * It needs all 16 registers. Given intrinsics, GCC keeps the sums in memory, which takes 1.5 times as long. */
// clang-format off
#define ACCUMULATE(row, low, high)                                                                                     \
    __asm__("vpbroadcastd %[first], %[a]\n"  "vpbroadcastd %[second], %[b]\n"                                          \
            "vpmaddubsw %[w0], %[a], %[c]\n" "vpmaddubsw %[w1], %[a], %[a]\n"                                          \
            "vpmaddubsw %[w2], %[b], %[d]\n" "vpmaddubsw %[w3], %[b], %[b]\n"                                          \
            "vpaddw %[d], %[c], %[c]\n"      "vpaddw %[b], %[a], %[a]\n"                                               \
            "vpmaddwd %[ones], %[c], %[c]\n" "vpmaddwd %[ones], %[a], %[a]\n"                                          \
            "vpaddd %[c], %[left], %[left]\n" "vpaddd %[a], %[right], %[right]"                                        \
            : [left] "+x"(low), [right] "+x"(high), [a] "=&x"(a), [b] "=&x"(b), [c] "=&x"(c), [d] "=&x"(d)             \
            : [first] "m"(*(const uint8_t(*)[4])(rows + row * depth + k)),                                             \
              [second] "m"(*(const uint8_t(*)[4])(rows + row * depth + k + 4)),                                        \
              [w0] "x"(w0), [w1] "x"(w1), [w2] "x"(w2), [w3] "x"(w3), [ones] "m"(ONES))
// clang-format on

static const int16_t ONES[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

/* The products of TILE rows of `depth` activations with one panel. The rows of `sums` are SPAN apart. */
FAST static void panel_avx2(const uint8_t *rows, int64_t depth, const int8_t *panel, int32_t *sums) {
    __m256i s0 = _mm256_setzero_si256(), s1 = s0, s2 = s0, s3 = s0, s4 = s0, s5 = s0, s6 = s0, s7 = s0, a, b, c, d;
    for (int64_t k = 0; k < depth; k += 8) {
        const __m256i *weights = (const __m256i *)(panel + k * PANEL);
        const __m256i w0 = weights[0], w1 = weights[1], w2 = weights[2], w3 = weights[3];
        __builtin_prefetch((const char *)weights + AHEAD);
        __builtin_prefetch((const char *)weights + AHEAD + 64);
        ACCUMULATE(0, s0, s1);
        ACCUMULATE(1, s2, s3);
        ACCUMULATE(2, s4, s5);
        ACCUMULATE(3, s6, s7);
    }
    volatile __m256i(*totals)[SPAN / 8] = (void *)sums; /* or GCC merges the sums into one array, in memory */
    totals[0][0] = s0;
    totals[0][1] = s1;
    totals[1][0] = s2;
    totals[1][1] = s3;
    totals[2][0] = s4;
    totals[2][1] = s5;
    totals[3][0] = s6;
    totals[3][1] = s7;
}

/* Both kernels give sums[TILE][SPAN]. */
FAST static void tile_avx2(const uint8_t *rows, int64_t depth, const int8_t *panels, int32_t *sums) {
    panel_avx2(rows, depth, panels, sums);
    panel_avx2(rows, depth, panels + depth * PANEL, sums + PANEL);
}

/* Adds four activations of one row, times the two panels' weights, to that row's two sums.
 * Given the intrinsic, GCC copies every sum to another register and back at each step. */
// clang-format off
#define ACCUMULATE_WIDE(row, first_sum, second_sum)                                                                    \
    __asm__("vpdpbusd %[w0], %[a], %[left]\n" "vpdpbusd %[w1], %[a], %[right]"                                         \
            : [left] "+v"(first_sum), [right] "+v"(second_sum)                                                         \
            : [a] "v"(_mm512_set1_epi32(four_bytes(rows + row * depth + k))), [w0] "v"(w0), [w1] "v"(w1))
// clang-format on

WIDE static void tile_vnni(const uint8_t *rows, int64_t depth, const int8_t *panels, int32_t *sums) {
    __m512i s0 = _mm512_setzero_si512(), s1 = s0, s2 = s0, s3 = s0, s4 = s0, s5 = s0, s6 = s0, s7 = s0;
    for (int64_t k = 0; k < depth; k += 4) {
        const int8_t *first = panels + k * PANEL, *second = first + depth * PANEL;
        const __m512i w0 = _mm512_load_si512(first), w1 = _mm512_load_si512(second);
        __builtin_prefetch(first + depth * SPAN); /* the next pass's weights */
        __builtin_prefetch(second + depth * SPAN);
        ACCUMULATE_WIDE(0, s0, s1);
        ACCUMULATE_WIDE(1, s2, s3);
        ACCUMULATE_WIDE(2, s4, s5);
        ACCUMULATE_WIDE(3, s6, s7);
    }
    volatile __m512i *totals = (volatile __m512i *)sums;
    totals[0] = s0;
    totals[1] = s1;
    totals[2] = s2;
    totals[3] = s3;
    totals[4] = s4;
    totals[5] = s5;
    totals[6] = s6;
    totals[7] = s7;
}

/* One row as low + step * byte. */
FAST static void quantise(const float *x, int64_t size, uint8_t *bytes, float *low, float *step) {
    float least = x[0], most = x[0];
    for (int64_t k = 0; k < size; k++) {
        least = fminf(least, x[k]);
        most = fmaxf(most, x[k]);
    }
    *low = least;
    *step = (most - least) / LEVELS + 1e-30f;
    const float inverse = 1 / *step;
    int64_t k = 0;
    for (; k + 32 <= size; k += 32) {
        __m256i levels[4];
        for (int at = 0; at < 4; at++)
            levels[at] = _mm256_cvtps_epi32((_mm256_loadu_ps(x + k + 8 * at) - least) * inverse);
        const __m256i packed =
            _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]), _mm256_packs_epi32(levels[2], levels[3]));
        const __m256i in_order = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)(bytes + k), in_order);
    }
    for (; k < size; k++) bytes[k] = (uint8_t)(int32_t)((x[k] - least) * inverse + 0.5f);
}

/* One row's integer sums with the two panels that start at output `first`, as floats. */
FAST static inline void dequantise(const Linear *layer, int64_t first, const int32_t *sums, float low, float step,
                                   float *y, int adds) {
    for (int64_t at = 0; at < SPAN; at += 8) {
        const int64_t output = first + at, left = layer->outputs - output;
        const __m256 sum = _mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i *)(sums + at)));
        const __m256 offset = _mm256_loadu_ps(layer->sums + output) * low + _mm256_loadu_ps(layer->bias + output);
        __m256 result = sum * step * _mm256_loadu_ps(layer->scales + output) + offset;
        if (left >= 8 && adds) result += _mm256_loadu_ps(y + output);
        if (left >= 8)
            _mm256_storeu_ps(y + output, result);
        else
            for (int64_t k = 0; k < left; k++) y[output + k] = result[k] + (adds ? y[output + k] : 0);
    }
}

FAST void linear(const Linear *given, const float *x, int64_t stride, int64_t count, float *y, int adds,
                 uint8_t *bytes) {
    const Linear layer = *given; /* a copy, which no store to y can change */
    const int64_t depth = padded(layer.inputs, DEPTH);
    float lows[CHUNK], steps[CHUNK];
    for (int64_t row = 0; row < count; row++)
        quantise(x + row * stride, layer.inputs, bytes + row * depth, lows + row, steps + row);
    for (int64_t first = 0; first < layer.outputs; first += SPAN) {
        const int8_t *panels = layer.weights + first * depth;
        for (int64_t top = 0; top < count; top += TILE) {
            _Alignas(64) int32_t sums[TILE * SPAN];
            (layer.kernel == VNNI ? tile_vnni : tile_avx2)(bytes + top * depth, depth, panels, sums);
            for (int64_t row = top; row < smaller(top + TILE, count); row++)
                dequantise(&layer, first, sums + (row - top) * SPAN, lows[row], steps[row], y + row * layer.outputs,
                           adds);
        }
    }
}

EXPORTED int apply_linear(const Linear *layer, const float *x, int64_t count, float *y) {
    uint8_t *bytes = calloc(CHUNK, padded(layer->inputs, DEPTH));
    if (!bytes) return NO_MEMORY;
    for (int64_t at = 0; at < count; at += CHUNK)
        linear(layer, x + at * layer->inputs, layer->inputs, smaller(count - at, CHUNK), y + at * layer->outputs, 0,
               bytes);
    free(bytes);
    return DONE;
}
