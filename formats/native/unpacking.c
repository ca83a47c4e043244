/* Turns packed codes into floats, one tile of a row at a time.
 *
 * A tile is unpacked to bytes, widened, scaled and rounded while it lies in the first-level cache. Each step is a flat
 * loop without branches, which the compiler vectorises. The look-up of 16 levels needs intrinsics. With AVX2, a tile
 * in which nothing can overflow goes from bytes to results in one loop, which is about twice as fast.
 */
#include "unpacking.h"

#include <float.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TILE 1024
/* Some loops work in runs of this many values, and so write a little beyond a tile's end. */
#define RUN 8
#define ALIGNED __attribute__((aligned(64)))

/* A level and a scale within these bounds have a product that can neither overflow nor vanish, in F32 or BF16. */
#define SAFE_LEVEL 0x1p40f
#define SAFE_SCALE 0x1p60f

typedef void look_up_16(float *out, const uint8_t *codes, const loose_f32 *levels, int count);

/* A tile of plain products. Each entry of `scales` and `zeros` serves `width` codes, and `left` codes remain of the
 * first. `width` is 1, or like `left` and `count` a multiple of QUICK_RUN. */
#define QUICK_RUN 16
struct quick_tile {
    const uint8_t *codes;
    const loose_f32 *scales, *zeros;
    int64_t width, left;
    int count;
};
/* Writes BF16 to `rounded`, or if that is NULL, F32 to `values`. */
typedef void scale_quickly(uint8_t *rounded, float *values, const struct codes *codes, struct quick_tile tile);

struct vector_unit {
    look_up_16 *look_up;
    scale_quickly *scale;
};

INLINE float as_f32(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t f32_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE int is_finite(float value) { return __builtin_fabsf(value) <= FLT_MAX; }

/* Gives each of the eight codes at the low end of `packed` a byte of its own, by halving the runs three times. */
INLINE uint64_t eight_codes(uint64_t packed, int bits) {
    const uint64_t four = (1ull << 4 * bits) - 1, two = ((1ull << 2 * bits) - 1) * 0x0000000100000001;
    const uint64_t one = ((1ull << bits) - 1) * 0x0001000100010001;
    packed = (packed & four) | (packed >> 4 * bits & four) << 32;
    packed = (packed & two) | (packed >> 2 * bits & two) << 16;
    return (packed & one) | (packed >> bits & one) << 8;
}

INLINE void unpack_stream(uint8_t *restrict out, const uint8_t *restrict in, int64_t available, int bits, int count) {
    uint64_t runs[TILE / RUN];
    const int run_count = (count + RUN - 1) / RUN;
    int run = 0;
    for (; run < run_count && run * bits + 8 <= available; run++) runs[run] = *(const loose_u64 *)(in + run * bits);
    for (; run < run_count; run++) {
        runs[run] = 0;
        memcpy(&runs[run], in + run * bits, (size_t)(available - run * bits));
    }
    for (run = 0; run < run_count; run++) ((loose_u64 *)out)[run] = eight_codes(runs[run], bits);
}

INLINE void unpack_words(uint8_t *restrict out, const loose_u32 *restrict row, int64_t column, int bits, int count) {
    const int per_word = 32 / bits;
    int place = (int)(column % per_word);
    row += column / per_word;
    for (int i = 0; i < count; i++) {
        out[i] = (uint8_t)(*row >> place * bits & ((1u << bits) - 1));
        if (++place == per_word) place = 0, row++;
    }
}

INLINE void unpack_down(uint8_t *restrict out, const struct codes *codes, const uint8_t *band, int row, int64_t column, int count) {
    const int place = codes->packing == DOWN_INTERLEAVED ? row / 2 + row % 2 * 4 : row;
    const int shift = place * codes->bits % 32;
    const uint32_t mask = (1u << codes->bits) - 1;
    const loose_u32 *restrict words = (const loose_u32 *)band + place * codes->bits / 32 * codes->columns + column;
    if (shift + codes->bits <= 32) {
        for (int i = 0; i < count; i++) out[i] = (uint8_t)(words[i] >> shift & mask);
    } else {
        const loose_u32 *restrict next = words + codes->columns;
        for (int i = 0; i < count; i++) out[i] = (uint8_t)((words[i] >> shift | next[i] << (32 - shift)) & mask);
    }
}

/* One byte for each code of a tile. `column` is a multiple of TILE, so a bit stream's tile begins with a byte. */
INLINE const uint8_t *unpack(uint8_t *restrict out, const struct codes *codes, const uint8_t *band, int row, int64_t column, int count) {
    if (codes->packing >= DOWN) {
        unpack_down(out, codes, band, row, column, count);
        return out;
    }
    const uint8_t *restrict in = band + column / 8 * codes->bits;
    if (codes->bits == 8) return in;
    if (codes->packing == ALONG_IN_WORDS) unpack_words(out, (const loose_u32 *)band, column, codes->bits, count);
    else if (codes->packing == ALONG_HIGH_FIRST)
        for (int i = 0; i < (count + 1) / 2; i++) ((loose_u16 *)out)[i] = (uint16_t)((in[i] >> 4 | in[i] << 8) & 0x0F0F);
    else if (codes->bits == 4)
        for (int i = 0; i < (count + 1) / 2; i++) ((loose_u16 *)out)[i] = (uint16_t)((in[i] | in[i] << 4) & 0x0F0F);
    else unpack_stream(out, in, codes->data + codes->size - in, codes->bits, count);
    return out;
}

INLINE void widen(float *restrict out, const uint8_t *restrict in, const struct codes *codes, look_up_16 *look_up, int count) {
    const loose_f32 *restrict levels = codes->levels;
    const int flip = codes->flip, offset = codes->offset;
    if (!levels) for (int i = 0; i < count; i++) out[i] = (float)((in[i] ^ flip) - offset);
    else if (look_up && codes->bits == 4) look_up(out, in, levels, count);
    else for (int i = 0; i < count; i++) out[i] = levels[in[i]];
}

/* The entry of one row of a grid for each column of a tile. */
INLINE const loose_f32 *spread(float *restrict out, const loose_f32 *restrict row, const struct factors *factors, int64_t column, int count) {
    const int64_t width = factors->width;
    if (factors->groups) {
        const loose_u32 *restrict groups = factors->groups + column;
        for (int i = 0; i < count; i++) out[i] = row[groups[i]];
        return out;
    }
    if (width == 1) return row + column;
    row += column / width;
    for (int64_t start = 0, end = width - column % width; start < count; start = end, end += width) {
        const float entry = *row++;
        const float __attribute__((vector_size(16))) four = {entry, entry, entry, entry};
        for (int64_t i = start, stop = end < count ? end : count; i < stop; i += RUN) {
            memcpy(out + i, &four, 16);
            memcpy(out + i + 4, &four, 16);
        }
    }
    return out;
}

INLINE float rounded_to_bf16(float value) {
    const uint32_t bits = f32_bits(value);
    return value == value ? as_f32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000) : value;
}

/* Adding `aligner` leaves F16's last bit as the last bit of the sum, so the addition does the rounding. */
INLINE float rounded_to_f16(float value) {
    const float magnitude = __builtin_fabsf(value), power = as_f32(f32_bits(value) & 0x7F800000);
    const float aligner = (power > 0x1p-14f ? power : 0x1p-14f) * 0x1p13f;
    return __builtin_copysignf(magnitude >= 65520.0f ? __builtin_inff() : magnitude + aligner - aligner, value);
}

/* The whole formula, for any numbers. It counts the results that overflow or vanish. */
INLINE void scale_and_count(float *restrict values, const loose_f32 *restrict scales, const loose_f32 *restrict biases,
                            const struct factors *factors, struct scaling *scaling, int count) {
    float results[TILE] ALIGNED;
    if (factors->divides) for (int i = 0; i < count; i++) results[i] = values[i] / scales[i];
    else for (int i = 0; i < count; i++) results[i] = values[i] * scales[i];
    if (factors->product_type == BF16) for (int i = 0; i < count; i++) results[i] = rounded_to_bf16(results[i]);
    if (factors->product_type == F16) for (int i = 0; i < count; i++) results[i] = rounded_to_f16(results[i]);
    const float factor = factors->factor, addend = factors->addend;
    const uint32_t saturate = (uint32_t)scaling->saturate;
    uint32_t overflowed = 0, flushed = 0;
    for (int i = 0; i < count; i++) {
        const float product = results[i] * factor, result = product + biases[i] + addend;
        const uint32_t was_finite = is_finite(values[i]) & is_finite(scales[i]) & is_finite(biases[i]);
        const uint32_t overflow = was_finite & (__builtin_fabsf(result) > FLT_MAX);
        overflowed += overflow;
        flushed += was_finite & (product == 0) & (result == 0) & (values[i] != 0) & (scales[i] != 0);
        /* The bits just below those of an infinity are the largest finite value. */
        values[i] = as_f32(f32_bits(with_plain_nan(result)) - (overflow & saturate));
    }
    scaling->overflowed += overflowed;
    scaling->flushed += flushed;
}

INLINE int lie_within(const loose_f32 *values, int64_t count, float bound) {
    uint32_t outside = 0;
    for (int64_t i = 0; values && i < count; i++) {
        const float magnitude = __builtin_fabsf(values[i]);
        outside |= (magnitude > bound) | (magnitude != magnitude) | ((magnitude < 1 / bound) & (magnitude != 0));
    }
    return !outside;
}

/* Whether each value is a plain product that needs no counting. */
INLINE int is_plain(const struct codes *codes, const struct factors *factors, int64_t rows) {
    if (factors->biases || factors->divides || factors->product_type != F32) return 0;
    if (factors->factor != 1 || f32_bits(factors->addend) != f32_bits(-0.0f)) return 0;
    const int64_t entries = ((factors->first_row + rows - 1) / factors->height + 1) * factors->across;
    const int64_t levels = (codes->has_levels_by_row ? rows : 1) << codes->bits;
    return lie_within(codes->levels, levels, SAFE_LEVEL) && lie_within(factors->zeros, entries, SAFE_LEVEL) &&
           lie_within(factors->scales, entries, SAFE_SCALE);
}

/* Short rows waste most of a tile. Where the codes and the grids both run on from row to row, they are one long row. */
INLINE void join_rows(struct codes *codes, const struct factors *factors) {
    if (codes->has_levels_by_row || codes->packing > ALONG_HIGH_FIRST || codes->columns * codes->bits != codes->band_bytes * 8) return;
    if (factors->scales && (factors->groups || factors->height != 1 || factors->across * factors->width != codes->columns)) return;
    codes->columns = codes->count;
}

INLINE void scale_in_steps(float *restrict values, const struct factors *factors, int64_t grid_row, int64_t column, int count,
                           int plain, struct scaling *scaling) {
    float scales[TILE + RUN] ALIGNED, shifts[TILE + RUN] ALIGNED;
    if (factors->zeros) {
        const loose_f32 *zeros = spread(shifts, factors->zeros + grid_row, factors, column, count);
        for (int i = 0; i < count; i++) values[i] -= zeros[i];
    }
    const loose_f32 *each = spread(scales, factors->scales + grid_row, factors, column, count), *biases = shifts;
    if (plain) {
        for (int i = 0; i < count; i++) values[i] *= each[i];
        return;
    }
    /* Adding -0 changes nothing, not even the sign of a zero. */
    if (factors->biases) biases = spread(shifts, factors->biases + grid_row, factors, column, count);
    else for (int i = 0; i < count; i++) shifts[i] = -0.0f;
    scale_and_count(values, each, biases, factors, scaling, count);
}

INLINE void scale_at_once(scale_quickly *scale, uint8_t *rounded, float *values, const uint8_t *bytes, const struct codes *codes,
                          const struct factors *factors, int64_t grid_row, int64_t column, int count) {
    float scales[TILE + RUN] ALIGNED, zeros[TILE + RUN] ALIGNED;
    struct quick_tile tile = {bytes, NULL, NULL, 1, 1, count};
    if (!factors->groups && factors->width % QUICK_RUN == 0) {
        const int64_t first = grid_row + column / factors->width;
        tile.width = factors->width, tile.left = tile.width - column % tile.width;
        tile.scales = factors->scales + first;
        if (factors->zeros) tile.zeros = factors->zeros + first;
    } else {
        tile.scales = spread(scales, factors->scales + grid_row, factors, column, count);
        if (factors->zeros) tile.zeros = spread(zeros, factors->zeros + grid_row, factors, column, count);
    }
    scale(rounded, values, codes, tile);
}

INLINE void unpack_rows(struct vector_unit unit, uint8_t *out, struct codes codes, const struct factors *factors,
                        struct scaling *scaling, const struct cast_kernel *rounding, struct cast *cast) {
    uint8_t unpacked[TILE + RUN] ALIGNED = {0};
    float values[TILE + RUN] ALIGNED;
    const int plain = factors->scales && is_plain(&codes, factors, (codes.count - 1) / codes.columns + 1);
    const int may_be_quick = unit.scale && plain && (!codes.levels || codes.bits == 4);
    join_rows(&codes, factors);
    for (int64_t row = 0, left = codes.count; left; row++) {
        const uint8_t *band = codes.data + row / codes.band_rows * codes.band_bytes;
        const int64_t grid_row = (factors->first_row + row) / factors->height * factors->across;
        const int64_t length = left < codes.columns ? left : codes.columns;
        for (int64_t column = 0; column < length; column += TILE) {
            const int count = (int)(length - column < TILE ? length - column : TILE);
            const uint8_t *bytes = unpack(unpacked, &codes, band, (int)(row % codes.band_rows), column, count);
            uint8_t *rounded = NULL;
            if (may_be_quick && count % QUICK_RUN == 0) {
                if (cast->target == BF16) rounded = out;
                scale_at_once(unit.scale, rounded, values, bytes, &codes, factors, grid_row, column, count);
            } else {
                widen(values, bytes, &codes, unit.look_up, count);
                if (factors->scales) scale_in_steps(values, factors, grid_row, column, count, plain, scaling);
            }
            if (!rounded) rounding->run(cast, out, (const uint8_t *)values, (size_t)count);
            out += (size_t)count * float_size(cast->target);
        }
        left -= length;
        if (codes.has_levels_by_row) codes.levels += 1 << codes.bits;
    }
}

#if defined(__x86_64__)
AVX2 INLINE __m256i eight_bytes(const uint8_t *codes) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)codes)); }

AVX2 INLINE __m256 eight_levels(__m256i index, __m256 low, __m256 high) {
    const __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(index, 28));
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, index), _mm256_permutevar8x32_ps(high, index), is_high);
}

AVX2 static void look_up_in_vectors(float *out, const uint8_t *codes, const loose_f32 *levels, int count) {
    const __m256 low = _mm256_loadu_ps((const void *)levels), high = _mm256_loadu_ps((const void *)(levels + 8));
    for (int i = 0; i < count; i += 8) _mm256_storeu_ps(out + i, eight_levels(eight_bytes(codes + i), low, high));
}

/* Rounds 16 finite values to the nearest BF16, and ties to even. */
AVX2 INLINE void store_bf16(uint8_t *out, const __m256 *values) {
    __m256i halves[2];
    for (int half = 0; half < 2; half++) {
        const __m256i bits = _mm256_castps_si256(values[half]);
        const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        halves[half] = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), is_odd), 16);
    }
    _mm256_storeu_si256((void *)out, _mm256_permute4x64_epi64(_mm256_packus_epi32(halves[0], halves[1]), 0xD8));
}

AVX2 INLINE void scale_runs(uint8_t *rounded, float *values, const struct codes *codes, struct quick_tile tile, int has_levels, int by_column) {
    const __m256 none = _mm256_setzero_ps();
    const __m256 low = has_levels ? _mm256_loadu_ps((const void *)codes->levels) : none;
    const __m256 high = has_levels ? _mm256_loadu_ps((const void *)(codes->levels + 8)) : none;
    const __m256i flip = _mm256_set1_epi32(codes->flip), offset = _mm256_set1_epi32(codes->offset);
    for (int64_t i = 0, end = by_column ? tile.count : tile.left, group = 0; i < tile.count; end += tile.width, group++) {
        __m256 scale = _mm256_set1_ps(tile.scales[group]), zero = tile.zeros ? _mm256_set1_ps(tile.zeros[group]) : none;
        for (const int64_t stop = end < tile.count ? end : tile.count; i < stop; i += QUICK_RUN) {
            __m256 results[2];
            for (int half = 0; half < 2; half++) {
                const int64_t at = i + 8 * half;
                const __m256i index = eight_bytes(tile.codes + at);
                const __m256 level = has_levels ? eight_levels(index, low, high)
                                                : _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_xor_si256(index, flip), offset));
                if (by_column) scale = _mm256_loadu_ps((const void *)(tile.scales + at));
                if (by_column && tile.zeros) zero = _mm256_loadu_ps((const void *)(tile.zeros + at));
                results[half] = _mm256_mul_ps(_mm256_sub_ps(level, zero), scale);
            }
            if (rounded) store_bf16(rounded + 2 * i, results);
            else for (int half = 0; half < 2; half++) _mm256_storeu_ps(values + i + 8 * half, results[half]);
        }
    }
}

/* Each case passes constants, so that the compiler makes a loop for it. */
AVX2 static void scale_in_vectors(uint8_t *rounded, float *values, const struct codes *codes, struct quick_tile tile) {
    if (codes->levels && tile.width == 1) scale_runs(rounded, values, codes, tile, 1, 1);
    else if (codes->levels) scale_runs(rounded, values, codes, tile, 1, 0);
    else if (tile.width == 1) scale_runs(rounded, values, codes, tile, 0, 1);
    else scale_runs(rounded, values, codes, tile, 0, 0);
}
#define HAS_VECTORS has_avx2()
#elif defined(__aarch64__)
static void look_up_in_vectors(float *out, const uint8_t *codes, const loose_f32 *levels, int count) {
    const uint8_t *bytes = (const uint8_t *)levels;
    const uint8x16x4_t table = {{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    /* Code c selects the bytes 4c to 4c + 3 of the table. */
    const uint32x4_t places = vdupq_n_u32(0x03020100);
    for (int i = 0; i < count; i += 8) {
        const uint16x8_t index = vmovl_u8(vld1_u8(codes + i));
        const uint32x4_t halves[2] = {vmovl_u16(vget_low_u16(index)), vmovl_high_u16(index)};
        for (int half = 0; half < 2; half++)
            vst1q_u8((uint8_t *)(out + i + 4 * half), vqtbl4q_u8(table, vreinterpretq_u8_u32(vmlaq_n_u32(places, halves[half], 0x04040404))));
    }
}
#define scale_in_vectors NULL
#define HAS_VECTORS 1
#else
#define look_up_in_vectors NULL
#define scale_in_vectors NULL
#define HAS_VECTORS 0
#endif

AVX2 static void unpack_in_vectors(uint8_t *out, struct codes codes, const struct factors *factors, struct scaling *scaling,
                                   const struct cast_kernel *rounding, struct cast *cast) {
    unpack_rows((struct vector_unit){look_up_in_vectors, scale_in_vectors}, out, codes, factors, scaling, rounding, cast);
}

/* Most files list each column's group although the groups are in order, and then the list need not be followed. */
static int check_groups(struct factors *factors, int64_t columns) {
    int in_order = 1;
    for (int64_t column = 0, group = 0, left = factors->width; column < columns; column++) {
        if (factors->groups[column] >= factors->across) return 0;
        in_order &= factors->groups[column] == group;
        if (!--left) group++, left = factors->width;
    }
    if (in_order) factors->groups = NULL;
    return 1;
}

int unpack_codes(int vector, uint8_t *out, struct codes codes, struct factors factors, struct cast *cast, int counts_overflow) {
    if (factors.groups && !check_groups(&factors, codes.columns)) return 0;
    struct cast_kernel kernels[MAX_CAST_KERNELS];
    const int plain_kernel = find_cast_kernels(kernels) - 1;
    struct scaling scaling = {cast->saturate || !counts_overflow, 0, 0};
    if (vector && HAS_VECTORS) unpack_in_vectors(out, codes, &factors, &scaling, &kernels[0], cast);
    else unpack_rows((struct vector_unit){NULL, NULL}, out, codes, &factors, &scaling, &kernels[plain_kernel], cast);
    if (counts_overflow) cast->overflowed += scaling.overflowed;
    cast->flushed += scaling.flushed;
    return 1;
}
