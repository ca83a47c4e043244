/* The matrix product of an adapter, the norms of DoRA, and the sum of an average.
 *
 * These kernels only notice a result that is not finite. The caller then computes that piece again with numpy, which
 * counts what overflowed. So the loops have no branches, and never need to make a NaN the same on every CPU. */
#include "merging.h"

#include <math.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef double __attribute__((aligned(1), may_alias)) loose_f64;

#define F32_EXPONENT 0x7F800000
#define TILE_ROWS 6
#define TILE_COLUMNS 16
/* The right factor is packed this many columns at a time, so that at the usual ranks they stay in the L1 cache. */
#define BAND_COLUMNS (PRODUCT_SCRATCH_BYTES / 4)
/* A row's squares are summed in this many interleaved parts, on every CPU. */
#define SQUARE_LANES 16

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float value_at(const uint8_t *values, size_t place, int bf16) {
    const uint32_t bits = bf16 ? (uint32_t)((const loose_u16 *)values)[place] << 16 : ((const loose_u32 *)values)[place];
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* A finite value minus itself is +0, and any other gives NaN. */
INLINE uint32_t nonzero_unless_finite(float value) { return bits_of(value - value); }

/* Adding a much larger number and taking it away again drops the low bits, with ties going to even. */
INLINE float coarsened(float value, struct product product) {
    const uint32_t exponent = bits_of(value) & F32_EXPONENT;
    float large;
    memcpy(&large, &exponent, 4);
    large = (large > product.smallest_normal ? large : product.smallest_normal) * (1.5f * product.coarseness);
    return (value + large) - large;
}

/* Each `fused` gives factor * values + sums with a single rounding, as fmaf does. Each `widened` loads BF16 values. */
typedef float four_floats __attribute__((vector_size(16)));

#if defined(__x86_64__)
#define AVX2_FMA __attribute__((target("avx2,fma")))

AVX2_FMA INLINE __m256 avx2_fused(float factor, __m256 values, __m256 sums) {
    return _mm256_fmadd_ps(_mm256_set1_ps(factor), values, sums);
}

AVX2_FMA INLINE __m256 avx2_widened(const uint8_t *bf16) {
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bf16)), 16);
}

/* This is for CPUs without FMA. The product is exact in F64, and the sum is rounded to odd there, so that rounding it
 * again to F32 does no harm. */
INLINE __m128 two_fused(__m128d factor, __m128 values, __m128 sums) {
    const __m128d product = factor * _mm_cvtps_pd(values), addend = _mm_cvtps_pd(sums), total = product + addend;
    const __m128d taken = total - product, error = (product - (total - taken)) + (addend - taken);
    const __m128i inexact = _mm_srli_epi64((__m128i)_mm_cmpneq_pd(error, _mm_setzero_pd()), 63);
    const __m128i too_far = _mm_srli_epi64((__m128i)error ^ (__m128i)total, 63) & inexact;
    return _mm_cvtpd_ps((__m128d)(((__m128i)total - too_far) | inexact));
}

INLINE four_floats plain_fused(float factor, four_floats values, four_floats sums) {
    const __m128d wide = _mm_set1_pd(factor);
    return _mm_movelh_ps(two_fused(wide, values, sums), two_fused(wide, _mm_movehl_ps(values, values), _mm_movehl_ps(sums, sums)));
}
#elif defined(__aarch64__)
INLINE four_floats plain_fused(float factor, four_floats values, four_floats sums) { return vfmaq_n_f32(sums, values, factor); }
#else
INLINE four_floats plain_fused(float factor, four_floats values, four_floats sums) {
    for (int lane = 0; lane < 4; lane++) sums[lane] = fmaf(factor, values[lane], sums[lane]);
    return sums;
}
#endif

INLINE four_floats plain_widened(const uint8_t *bf16) {
    typedef uint16_t four_halves __attribute__((vector_size(8), aligned(1), may_alias));
    typedef uint32_t four_words __attribute__((vector_size(16)));
    return (four_floats)(__builtin_convertvector(*(const four_halves *)bf16, four_words) << 16);
}

#define UNROLLED _Pragma("GCC unroll 6") for

/* Defines NAME_band, which adds the product to a band of columns, one tile after another. A tile's sums stay in
 * registers. `packed` has each tile's columns of the right factor. This is a macro because each CPU needs a vector type
 * of its own. */
#define DEFINE_BAND(NAME, LANES, VECTORS, TARGET)                                                                                 \
    typedef float NAME##_floats __attribute__((vector_size(4 * LANES)));                                                          \
    typedef NAME##_floats __attribute__((aligned(1), may_alias)) NAME##_loose;                                                    \
    typedef int32_t NAME##_bits __attribute__((vector_size(4 * LANES)));                                                          \
    TARGET INLINE uint32_t NAME##_rows(loose_f32 *out, const uint8_t *weights, const loose_f32 *left,                             \
                                       const loose_f32 *packed, const struct product *product, const int rows, size_t tiles) {    \
        const size_t rank = product->rank, columns = product->columns;                                                            \
        const float scale = product->scale, widening = 1.5f * product->coarseness;                                                \
        const NAME##_bits least = (NAME##_bits){0} + (int32_t)bits_of(product->smallest_normal);                                  \
        const int bf16 = product->bf16_weights;                                                                                   \
        NAME##_bits faults = {0};                                                                                                 \
        for (size_t first = 0; first < tiles * TILE_COLUMNS; first += TILE_COLUMNS) {                                             \
            NAME##_floats sums[TILE_ROWS][VECTORS];                                                                               \
            UNROLLED(int i = 0; i < rows; i++) UNROLLED(int j = 0; j < VECTORS; j++) sums[i][j] = (NAME##_floats){0};             \
            for (size_t k = 0; k < rank; k++, packed += TILE_COLUMNS)                                                             \
                UNROLLED(int i = 0; i < rows; i++) UNROLLED(int j = 0; j < VECTORS; j++)                                          \
                    sums[i][j] = NAME##_fused(left[i * rank + k], ((const NAME##_loose *)packed)[j], sums[i][j]);                 \
            UNROLLED(int i = 0; i < rows; i++) UNROLLED(int j = 0; j < VECTORS; j++) {                                            \
                const size_t place = i * columns + first + j * LANES;                                                             \
                NAME##_floats result = sums[i][j] * scale;                                                                        \
                if (widening) {                                                                                                   \
                    const NAME##_bits exponent = (NAME##_bits)result & F32_EXPONENT, above = exponent > least;                    \
                    const NAME##_floats large = (NAME##_floats)((exponent & above) | (least & ~above)) * widening;                \
                    result = (result + large) - large;                                                                            \
                }                                                                                                                 \
                if (bf16) result += NAME##_widened(weights + 2 * place);                                                          \
                else result += *(const NAME##_loose *)(weights + 4 * place);                                                      \
                *(NAME##_loose *)(out + place) = result;                                                                          \
                faults |= (NAME##_bits)(result - result);                                                                         \
            }                                                                                                                     \
        }                                                                                                                         \
        uint32_t fault = 0;                                                                                                       \
        for (int lane = 0; lane < LANES; lane++) fault |= (uint32_t)faults[lane];                                                 \
        return fault;                                                                                                             \
    }                                                                                                                             \
    TARGET static uint32_t NAME##_band(loose_f32 *out, const uint8_t *weights, const loose_f32 *left,                             \
                                       const loose_f32 *packed, const struct product *product, size_t tiles) {                    \
        const size_t columns = product->columns, row_bytes = columns * (product->bf16_weights ? 2 : 4), rank = product->rank;     \
        uint32_t fault = 0;                                                                                                       \
        size_t i = 0;                                                                                                             \
        for (; i + TILE_ROWS <= product->rows; i += TILE_ROWS)                                                                    \
            fault |= NAME##_rows(out + i * columns, weights + i * row_bytes, left + i * rank, packed, product, TILE_ROWS, tiles); \
        for (; i < product->rows; i++)                                                                                            \
            fault |= NAME##_rows(out + i * columns, weights + i * row_bytes, left + i * rank, packed, product, 1, tiles);         \
        return fault;                                                                                                             \
    }

/* A tile is two vectors wide with AVX2, and four with NEON, which has twice the registers. */
DEFINE_BAND(plain, 4, 4, )
#if defined(__x86_64__)
DEFINE_BAND(avx2, 8, 2, AVX2_FMA)
#endif

/* Handles the columns from `first` on, which are too few for a tile. */
INLINE uint32_t add_to_last_columns(loose_f32 *out, const uint8_t *weights, const loose_f32 *left, const loose_f32 *right,
                                    struct product product, size_t first) {
    uint32_t fault = 0;
    for (size_t i = 0; i < product.rows; i++)
        for (size_t j = first; j < product.columns; j++) {
            float sum = 0;
            for (size_t k = 0; k < product.rank; k++) sum = fmaf(left[i * product.rank + k], right[k * product.columns + j], sum);
            sum = product.coarseness ? coarsened(sum * product.scale, product) : sum * product.scale;
            const size_t place = i * product.columns + j;
            fault |= nonzero_unless_finite(out[place] = value_at(weights, place, product.bf16_weights) + sum);
        }
    return fault;
}

int add_product(int vector, uint8_t *out, const uint8_t *weights, const uint8_t *left, const uint8_t *right, uint8_t *scratch,
                struct product product) {
    __typeof__(plain_band) *add_to_band = plain_band;
#if defined(__x86_64__)
    if (vector && has_avx2() && __builtin_cpu_supports("fma")) add_to_band = avx2_band;
#endif
    (void)vector;
    const size_t tiled = product.columns - product.columns % TILE_COLUMNS, tile_bytes = 4 * TILE_COLUMNS;
    uint32_t fault = 0;
    for (size_t first = 0; first < tiled; first += BAND_COLUMNS) {
        const size_t tiles = (tiled - first < BAND_COLUMNS ? tiled - first : BAND_COLUMNS) / TILE_COLUMNS;
        for (size_t k = 0; k < product.rank; k++)
            for (size_t tile = 0; tile < tiles; tile++)
                memcpy(scratch + (tile * product.rank + k) * tile_bytes, right + 4 * (k * product.columns + first) + tile * tile_bytes, tile_bytes);
        const uint8_t *band = weights + first * (product.bf16_weights ? 2 : 4);
        fault |= add_to_band((loose_f32 *)out + first, band, (const loose_f32 *)left, (const loose_f32 *)scratch, &product, tiles);
    }
    return !(fault | add_to_last_columns((loose_f32 *)out, weights, (const loose_f32 *)left, (const loose_f32 *)right, product, tiled));
}

INLINE uint32_t sum_loop(loose_f32 *restrict totals, const uint8_t *restrict values, const int bf16, size_t count, float divisor) {
    uint32_t fault = 0;
    if (divisor == 1)
        for (size_t i = 0; i < count; i++) fault |= nonzero_unless_finite(totals[i] += value_at(values, i, bf16));
    else
        for (size_t i = 0; i < count; i++) fault |= nonzero_unless_finite(totals[i] = (totals[i] + value_at(values, i, bf16)) / divisor);
    return fault;
}

INLINE int sum_either(void *totals, const uint8_t *values, int bf16, size_t count, float divisor) {
    return !(bf16 ? sum_loop(totals, values, 1, count, divisor) : sum_loop(totals, values, 0, count, divisor));
}

AVX2 static int sum_avx2(void *totals, const uint8_t *values, int bf16, size_t count, float divisor) {
    return sum_either(totals, values, bf16, count, divisor);
}

int add_and_divide(int vector, uint8_t *totals, const uint8_t *values, int bf16, size_t count, float divisor) {
    if (vector && has_avx2()) return sum_avx2(totals, values, bf16, count, divisor);
    return sum_either(totals, values, bf16, count, divisor);
}

INLINE void squares_loop(loose_f64 *restrict sums, const loose_f32 *restrict values, struct lines lines) {
    if (lines.by_columns) memset(sums, 0, 8 * lines.columns);
    for (size_t i = 0; i < lines.rows; i++, values += lines.columns) {
        if (lines.by_columns) {
            for (size_t j = 0; j < lines.columns; j++) sums[j] += (double)values[j] * values[j];
            continue;
        }
        double parts[SQUARE_LANES] = {0}, sum = 0;
        size_t j = 0;
        for (; j + SQUARE_LANES <= lines.columns; j += SQUARE_LANES)
            _Pragma("GCC unroll 1") for (int lane = 0; lane < SQUARE_LANES; lane++) parts[lane] += (double)values[j + lane] * values[j + lane];
        for (int lane = 0; j < lines.columns; lane++, j++) parts[lane] += (double)values[j] * values[j];
        for (int lane = 0; lane < SQUARE_LANES; lane++) sum += parts[lane];
        sums[i] = sum;
    }
}

AVX2 static void squares_avx2(void *sums, const void *values, struct lines lines) { squares_loop(sums, values, lines); }

void sum_squares(int vector, uint8_t *sums, const uint8_t *values, struct lines lines) {
    if (vector && has_avx2()) squares_avx2(sums, values, lines);
    else squares_loop((void *)sums, (const void *)values, lines);
}

INLINE int lengths_loop(loose_f32 *restrict out, const loose_f32 *restrict values, const loose_f64 *restrict factors, struct lines lines) {
    uint32_t fault = 0;
    for (size_t i = 0; i < lines.rows; i++, out += lines.columns, values += lines.columns)
        if (lines.by_columns)
            for (size_t j = 0; j < lines.columns; j++) fault |= nonzero_unless_finite(out[j] = (float)(values[j] * factors[j]));
        else
            for (size_t j = 0; j < lines.columns; j++) fault |= nonzero_unless_finite(out[j] = (float)(values[j] * factors[i]));
    return !fault;
}

AVX2 static int lengths_avx2(void *out, const void *values, const void *factors, struct lines lines) {
    return lengths_loop(out, values, factors, lines);
}

int set_lengths(int vector, uint8_t *out, const uint8_t *values, const uint8_t *lengths, uint8_t *sums, struct lines lines) {
    loose_f64 *factors = (loose_f64 *)sums;
    for (size_t i = 0; i < (lines.by_columns ? lines.columns : lines.rows); i++)
        factors[i] = factors[i] == 0 ? 1 : ((const loose_f32 *)lengths)[i] / sqrt(factors[i]);
    if (vector && has_avx2()) return lengths_avx2(out, values, factors, lines);
    return lengths_loop((void *)out, (const void *)values, factors, lines);
}
