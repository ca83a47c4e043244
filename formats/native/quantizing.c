/* Quantizes bands of rows: finds each group's extremes, derives its scale, and then rounds and packs its values.
 *
 * A band is treated as one flat run of groups. Each step is a loop without branches, which the compiler vectorises for
 * each instruction set. The weights' type only changes the constants of a `precision`, so that there are few loops.
 */
#include "quantizing.h"

#include <string.h>

/* Values are encoded this many at a time, and each position of a tile has running sums of its own. */
#define TILE 256
#define SPREAD 16
#define SIGN 0x80000000u
#define EXPONENT 0x7F800000
/* Adding this leaves a small number's nearest integer in the low bits of the sum. */
#define INTEGER_ALIGNER 0x1.8p23f
#define ALIGNED __attribute__((aligned(64)))

/* The reference computes in the weights' own type, so each step is rounded to that. */
struct precision {
    int dropped_bits;
    /* Below `least_normal`, adding `aligner` does the rounding. It is 0 where subnormals are those of F32. */
    float least_normal, aligner;
    /* A quotient of at most `vanishing` rounds to zero. Weights of `too_large` or more are refused. */
    float vanishing, epsilon, too_large;
};

static const struct precision PRECISIONS[FLOAT_TYPES] = {
    [F32] = {0, 0, 0, 0, 0x1p-23f, 0x1p127f},
    [F16] = {13, 0x1p-14f, 0.5f, 0x1p-25f, 0x1p-10f, 0x1p15f},
    [BF16] = {16, 0, 0, 0x1p-134f, 0x1p-7f, 0x1p127f},
};

/* One entry for each group of a band. `above` and `below` are magnitudes, as the bits of an F32. */
struct groups {
    size_t count;
    uint32_t *above, *below;
    float *scales, *zeros;
};

struct rounded {
    int32_t code;
    float value;
};

INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }
/* Selects without a branch, which would keep a loop from being vectorised. */
INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -(uint32_t)condition); }
INLINE int32_t power_of_two(int exponent) { return (127 + exponent) << 23; }
INLINE int has_nibbles(int method) { return method >= TO_UINT4; }
INLINE int32_t half_range(int method) { return has_nibbles(method) ? 8 : 128; }

INLINE size_t scale_bytes(int type, int method) {
    return method == TO_FP8_BY_INVERSE ? 4 : method == TO_NVFP4 || method == TO_MXFP4 ? 1 : float_size(type);
}

/* For finite values only. */
INLINE uint32_t from_f16(uint32_t bits) {
    const int32_t magnitude = bits & 0x7FFF;
    const uint32_t normal = (uint32_t)(magnitude << 13) + (112u << 23), subnormal = to_bits((float)magnitude * 0x1p-24f);
    return pick(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16;
}

INLINE float magnitude_as_float(int type, uint32_t bits) {
    return from_bits(type == F32 ? bits : type == BF16 ? bits << 16 : bits < 0x7C00 ? from_f16(bits) : EXPONENT | bits << 13);
}

/* Rounds a magnitude to a float type with `mantissa` bits, whose smallest normal number is 2 ** `lowest`. After the
 * aligner is added, the last bit of the sum is worth one step of that type, so the addition does the rounding. */
INLINE struct rounded to_small_float(int32_t magnitude, int mantissa, int lowest) {
    const int32_t binade = most(magnitude & EXPONENT, power_of_two(lowest));
    const uint32_t aligner = (uint32_t)binade + ((uint32_t)(23 - mantissa) << 23);
    const float sum = from_bits((uint32_t)magnitude) + from_bits(aligner);
    const int32_t steps = (int32_t)(to_bits(sum) - aligner);
    return (struct rounded){steps + ((binade - power_of_two(lowest)) >> (23 - mantissa)), sum - from_bits(aligner)};
}

INLINE struct rounded to_e4m3(float value) { return to_small_float(least(to_bits(value) & ~SIGN, to_bits(448)), 3, -6); }
INLINE struct rounded to_e2m1(float value) { return to_small_float(least(to_bits(value) & ~SIGN, to_bits(6)), 1, 0); }

INLINE int32_t to_integer(float value, int32_t half) {
    return least(most((int32_t)(to_bits(value + INTEGER_ALIGNER) - to_bits(INTEGER_ALIGNER)), -half), half - 1);
}

/* Rounds any magnitude that does not overflow the type. */
INLINE float rounded_magnitude(struct precision precision, float value) {
    const uint32_t bits = to_bits(value), dropped = (1u << precision.dropped_bits) - 1;
    const uint32_t normal = (bits + (dropped >> 1) + (bits >> precision.dropped_bits & dropped & 1)) & ~dropped;
    return from_bits(pick(value < precision.least_normal, to_bits(value + precision.aligner - precision.aligner), normal));
}

/* Veltkamp's splitting rounds a number of moderate size, with ties to even, in three operations. It keeps too many bits
 * of a subnormal, but such a quotient becomes a zero code in any case. */
INLINE float splitter_of(struct precision precision) { return (float)((1 << precision.dropped_bits) | 1); }
INLINE float rounded_quotient(float splitter, float value) { return value * splitter - (value * splitter - value); }

/* The bits of a float order its magnitude as an integer's do, and those of NaN come last. */
#define FIND_EXTREMES(word, signed_word, loose_word, sign)                                          \
    for (size_t group = 0; group < count; group++) {                                                \
        const loose_word *values = (const loose_word *)in + group * width;                          \
        signed_word high = 0;                                                                       \
        word low = sign;                                                                            \
        _Pragma("GCC unroll 1") for (size_t i = 0; i < width; i++) {                                \
            const word bits = values[i];                                                            \
            const signed_word ordered = (signed_word)(both_sides ? bits : bits & (word)(sign - 1)); \
            high = ordered > high ? ordered : high;                                                 \
            if (both_sides) low = bits > low ? bits : low;                                          \
        }                                                                                           \
        above[group] = (uint32_t)high;                                                              \
        if (both_sides) below[group] = low - sign;                                                  \
    }

/* Stores bits of the weights' own type. Without `both_sides`, `above` gets the largest magnitude of either sign. */
INLINE void find_extremes(int is_wide, int both_sides, uint32_t *restrict above, uint32_t *restrict below,
                          const uint8_t *restrict in, size_t count, size_t width) {
    if (is_wide) {
        FIND_EXTREMES(uint32_t, int32_t, loose_u32, SIGN)
    } else {
        FIND_EXTREMES(uint16_t, int16_t, loose_u16, 0x8000u)
    }
}

/* Widens extremes in place, and returns the greatest as it was before. */
INLINE uint32_t widen_extremes(int type, uint32_t *magnitudes, size_t count, uint32_t greatest) {
    const int shift = type == BF16 ? 16 : 0, is_f16 = type == F16;
    for (size_t i = 0; i < count; i++) {
        greatest = magnitudes[i] > greatest ? magnitudes[i] : greatest;
        magnitudes[i] = pick(is_f16, from_f16(magnitudes[i]), magnitudes[i] << shift);
    }
    return greatest;
}

/* Returns the bits of the band's largest magnitude. Where rows share scales, the first row's entries serve for all. */
INLINE uint32_t measure(const struct quantizing *job, struct groups groups, const uint8_t *in) {
    const size_t across = job->columns / job->width, width = job->width;
    const int is_wide = job->type == F32;
    uint32_t *above = groups.above, greatest = 0;
    if (job->method == TO_UINT4_ASYMMETRIC) {
        find_extremes(is_wide, 1, above, groups.below, in, groups.count, width);
        greatest = widen_extremes(job->type, groups.below, groups.count, 0);
    }
    /* With a constant width, the loop over a small group is a few instructions. */
    else if (!is_wide && width == 16) find_extremes(0, 0, above, NULL, in, groups.count, 16);
    else if (!is_wide && width == 32) find_extremes(0, 0, above, NULL, in, groups.count, 32);
    else find_extremes(is_wide, 0, above, NULL, in, groups.count, width);
    for (size_t row = across; job->height > 1 && row < groups.count; row += across)
        for (size_t i = 0; i < across; i++) above[i] = (uint32_t)most((int32_t)above[i], (int32_t)above[row + i]);
    return widen_extremes(job->type, above, job->height > 1 ? across : groups.count, greatest);
}

/* Fills `scales` and `zeros`. For a scale that is not of the weights' type, `above` gets the bits that are stored. */
INLINE void find_scales(const struct quantizing *job, size_t count, uint32_t *restrict above, const uint32_t *restrict below,
                        float *restrict scales, float *restrict zeros) {
    const struct precision precision = PRECISIONS[job->type];
    const float global_scale = job->global_scale, splitter = splitter_of(precision);
    const float steps = job->method == TO_FP8 ? 448 : (float)half_range(job->method) - 0.5f;
    const int is_f16 = job->type == F16;
    switch (job->method) {
    case TO_FP8_BY_INVERSE:
        for (size_t i = 0; i < count; i++) {
            const uint32_t factor = to_bits(1 / from_bits(above[i]) * 448);
            scales[i] = from_bits(pick(factor == EXPONENT, to_bits(1), factor));
            above[i] = to_bits(1 / scales[i]);
        }
        break;
    case TO_NVFP4:
        for (size_t i = 0; i < count; i++) {
            const struct rounded scale = to_e4m3(global_scale * rounded_magnitude(precision, from_bits(above[i]) / 6));
            scales[i] = from_bits(pick(scale.code == 0, to_bits(0.125f), to_bits(scale.value))) / global_scale;
            above[i] = pick(scale.code == 0, 0x20, (uint32_t)scale.code);
        }
        break;
    case TO_MXFP4:
        for (size_t i = 0; i < count; i++) {
            const int32_t exponent = most((int32_t)((above[i] + (1 << 21)) >> 23) - 2, is_f16 ? 111 : 0);
            /* The reference rounds the bits of an F16. For most subnormals that leaves 0, which it replaces with 1. */
            above[i] = pick(is_f16 & (from_bits(above[i]) < 0x1.8p-15f), 127, (uint32_t)exponent);
            scales[i] = from_bits((uint32_t)most((int32_t)(above[i] << 23), 1 << 22));
        }
        break;
    case TO_UINT4_ASYMMETRIC:
        for (size_t i = 0; i < count; i++) {
            const float low = from_bits(below[i]);
            const float scale = rounded_magnitude(precision, rounded_magnitude(precision, from_bits(above[i]) + low) / 15);
            const int32_t zero = to_integer(rounded_quotient(splitter, rounded_quotient(splitter, low / scale) - 8), 8);
            zeros[i] = (float)(int32_t)pick(scale > 0, (uint32_t)zero, pick(low > 0, 7, 0));
            scales[i] = from_bits(pick(scale > 0, to_bits(scale), to_bits(precision.epsilon)));
        }
        break;
    default:
        for (size_t i = 0; i < count; i++) {
            const float scale = rounded_magnitude(precision, from_bits(above[i]) / steps);
            scales[i] = from_bits(pick(scale > 0, to_bits(scale), to_bits(precision.epsilon)));
        }
    }
}

INLINE void store_scales(const struct quantizing *job, uint8_t *restrict out, const uint32_t *restrict stored,
                         const float *restrict scales, size_t count) {
    const size_t size = scale_bytes(job->type, job->method);
    const int is_f16 = job->type == F16;
    if (size == 4) memcpy(out, job->method == TO_FP8_BY_INVERSE ? (const void *)stored : scales, 4 * count);
    else if (size == 1) for (size_t i = 0; i < count; i++) out[i] = (uint8_t)stored[i];
    else for (size_t i = 0; i < count; i++) {
        const uint32_t bits = to_bits(scales[i]);
        ((loose_u16 *)out)[i] = (uint16_t)pick(is_f16, (uint32_t)to_small_float((int32_t)bits, 10, -14).code, bits >> 16);
    }
}

/* A word holds the zero points of one column of groups, from the band's first row down. */
INLINE void store_zero_points(loose_u32 *restrict out, const float *restrict zeros, size_t rows, size_t across) {
    memset(out, 0, 4 * across);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < across; i++) out[i] |= (uint32_t)((int32_t)zeros[row * across + i] + 8) << 4 * row;
}

/* Each loop over a tile has the same constant length, so the last tile of a band is padded with zero weights. */
struct tile {
    float weights[TILE] ALIGNED, scales[TILE + SPREAD] ALIGNED, zeros[TILE + SPREAD] ALIGNED;
    float steps[TILE] ALIGNED, squared_errors[TILE] ALIGNED, squared_weights[TILE] ALIGNED;
    uint32_t codes[TILE] ALIGNED;
    uint8_t bytes[TILE] ALIGNED;
};

INLINE void load_tile(int type, float *restrict weights, const uint8_t *restrict in) {
    const loose_u16 *halves = (const loose_u16 *)in;
    if (type == BF16) for (size_t i = 0; i < TILE; i++) weights[i] = from_bits((uint32_t)halves[i] << 16);
    else if (type == F16) for (size_t i = 0; i < TILE; i++) weights[i] = from_bits(from_f16(halves[i]));
    else memcpy(weights, in, 4 * TILE);
}

/* Gives each value of a tile its group's entry. The first group has `left` values to go. This may write past `count`. */
INLINE void spread(float *restrict tile, const float *restrict entries, size_t left, size_t width, size_t count) {
    for (size_t at = 0, stop = left; at < count;) {
        const float entry = *entries;
        for (size_t i = 0; i < SPREAD; i++) tile[at + i] = entry;
        at += SPREAD;
        if (at >= stop) at = stop, stop += width, entries++;
    }
}

/* Each step of a tile is a short loop of its own. In one long loop the CPU would wait on its chain of dependencies. */
INLINE void find_quotients(int type, int method, struct tile *tile) {
    /* NVFP4's scales are F32, and so are its quotients. */
    const struct precision precision = PRECISIONS[method == TO_NVFP4 ? F32 : type];
    const float splitter = splitter_of(precision), *weights = tile->weights, *scales = tile->scales;
    float *steps = tile->steps;
    if (method == TO_FP8_BY_INVERSE) {
        for (size_t i = 0; i < TILE; i++) steps[i] = weights[i] * scales[i];
    } else if (method == TO_NVFP4 || method == TO_MXFP4) {
        /* As in the reference, a quotient that is -0 loses its sign, but one that only E2M1 rounds to zero keeps it. */
        for (size_t i = 0; i < TILE; i++) {
            const float quotient = weights[i] / scales[i];
            steps[i] = from_bits(pick(__builtin_fabsf(quotient) > precision.vanishing, to_bits(rounded_quotient(splitter, quotient)), 0));
        }
    } else {
        for (size_t i = 0; i < TILE; i++) steps[i] = rounded_quotient(splitter, weights[i] / scales[i]);
    }
    if (method == TO_UINT4_ASYMMETRIC)
        for (size_t i = 0; i < TILE; i++) steps[i] = rounded_quotient(splitter, steps[i] + tile->zeros[i]);
}

INLINE void record_float(struct tile *tile, size_t i, struct rounded nearest, uint32_t sign, int bits) {
    tile->codes[i] = (uint32_t)nearest.code | sign >> (32 - bits);
    tile->steps[i] = from_bits(to_bits(nearest.value) | sign);
}

/* Finds the codes, and replaces each quotient with the number that its code stands for. */
INLINE void find_codes(int method, struct tile *tile) {
    const int32_t half = half_range(method), offset = method == TO_INT8 ? 0 : half;
    float *steps = tile->steps;
    if (method == TO_FP8 || method == TO_FP8_BY_INVERSE) {
        for (size_t i = 0; i < TILE; i++) record_float(tile, i, to_e4m3(steps[i]), to_bits(tile->weights[i]) & SIGN, 8);
    } else if (method == TO_NVFP4 || method == TO_MXFP4) {
        for (size_t i = 0; i < TILE; i++) record_float(tile, i, to_e2m1(steps[i]), to_bits(steps[i]) & SIGN, 4);
    } else {
        for (size_t i = 0; i < TILE; i++) {
            const int32_t code = to_integer(steps[i], half);
            tile->codes[i] = (uint32_t)(code + offset);
            steps[i] = (float)code - tile->zeros[i];
        }
    }
}

INLINE void add_square(struct tile *tile, size_t i, float restored, float per_unit) {
    const float error = (tile->weights[i] - restored) * per_unit, weight = tile->weights[i] * per_unit;
    tile->squared_errors[i] += error * error;
    tile->squared_weights[i] += weight * weight;
}

INLINE void add_squares(int method, struct tile *tile, float per_unit) {
    if (method == TO_FP8_BY_INVERSE) for (size_t i = 0; i < TILE; i++) add_square(tile, i, tile->steps[i] / tile->scales[i], per_unit);
    else for (size_t i = 0; i < TILE; i++) add_square(tile, i, tile->steps[i] * tile->scales[i], per_unit);
}

INLINE void store_tile(int method, uint8_t *restrict out, struct tile *restrict tile) {
    if (has_nibbles(method)) {
        const loose_u16 *pairs = (const loose_u16 *)tile->bytes;
        for (size_t i = 0; i < TILE; i++) tile->bytes[i] = (uint8_t)tile->codes[i];
        for (size_t i = 0; i < TILE / 2; i++) out[i] = (uint8_t)(pairs[i] | pairs[i] >> 4);
    } else {
        for (size_t i = 0; i < TILE; i++) out[i] = (uint8_t)tile->codes[i];
    }
}

static double total(float *sums) {
    for (size_t half = TILE / 2; half; half /= 2)
        for (size_t i = 0; i < half; i++) sums[i] += sums[half + i];
    return sums[0];
}

INLINE void encode(const struct quantizing *job, struct groups groups, float largest, uint8_t *out, uint8_t *sums, const uint8_t *in) {
    const int type = job->type, method = job->method;
    const size_t width = job->width, size = groups.count * width;
    const int per_byte = has_nibbles(method) ? 2 : 1;
    uint8_t padded[4 * TILE];
    struct tile tile;
    for (size_t i = 0; i < TILE; i++) tile.scales[i] = 1, tile.zeros[i] = tile.squared_errors[i] = tile.squared_weights[i] = 0;
    /* Squares are taken in units of about the largest weight, so that they neither overflow nor vanish. */
    const int32_t binade = most((int32_t)to_bits(largest) & EXPONENT, power_of_two(-126));
    const float per_unit = 1 / from_bits((uint32_t)binade);
    for (size_t done = 0; done < size; done += TILE) {
        const size_t count = size - done < TILE ? size - done : TILE, group = done / width, left = width - done % width;
        const uint8_t *weights = in + done * float_size(type);
        if (count < TILE) weights = memcpy(memset(padded, 0, sizeof padded), weights, count * float_size(type));
        load_tile(type, tile.weights, weights);
        spread(tile.scales, groups.scales + group, left, width, count);
        if (method == TO_UINT4_ASYMMETRIC) spread(tile.zeros, groups.zeros + group, left, width, count);
        find_quotients(type, method, &tile);
        find_codes(method, &tile);
        add_squares(method, &tile, per_unit);
        store_tile(method, count < TILE ? padded : out, &tile);
        if (count < TILE) memcpy(out, padded, count / per_byte);
        out += count / per_byte;
    }
    const double unit = from_bits((uint32_t)binade);
    const double totals[2] = {total(tile.squared_errors) * unit * unit, total(tile.squared_weights) * unit * unit};
    memcpy(sums, totals, sizeof totals);
}

size_t quantized_bytes(const struct quantizing *job, size_t rows) {
    const size_t across = job->columns / job->width;
    if (job->part == CODES) return rows * job->columns / (has_nibbles(job->method) ? 2 : 1);
    if (job->part == ZERO_POINTS) return (rows + LEAST_BAND_ROWS - 1) / LEAST_BAND_ROWS * across * 4;
    return (rows + job->height - 1) / job->height * across * scale_bytes(job->type, job->method);
}

INLINE float quantize_bands(const struct quantizing *job, uint8_t *out, uint8_t *sums, const uint8_t *in, void *scratch) {
    const size_t band_rows = quantizing_band_rows(job), across = job->columns / job->width, room = band_rows * across;
    struct groups groups = {0, scratch, (uint32_t *)scratch + room, (float *)scratch + 2 * room, (float *)scratch + 3 * room};
    uint32_t greatest = 0;
    for (size_t row = 0, band = 0; row < job->rows; row += band_rows, band++) {
        const size_t rows = job->rows - row < band_rows ? job->rows - row : band_rows, size = quantized_bytes(job, rows);
        groups.count = rows * across;
        const uint32_t bits = measure(job, groups, in);
        const float largest = magnitude_as_float(job->type, bits);
        greatest = bits > greatest ? bits : greatest;
        if (largest < PRECISIONS[job->type].too_large) {
            const size_t count = job->height > 1 ? across : groups.count;
            find_scales(job, count, groups.above, groups.below, groups.scales, groups.zeros);
            if (job->part == SCALES) store_scales(job, out, groups.above, groups.scales, count);
            else if (job->part == ZERO_POINTS) store_zero_points((loose_u32 *)out, groups.zeros, rows, across);
            else {
                for (size_t at = count; at < groups.count; at += count) memcpy(groups.scales + at, groups.scales, 4 * count);
                encode(job, groups, largest, out, sums + 16 * band, in);
            }
        } else {
            /* The caller refuses such weights, since their scales or restored values might not be finite. */
            memset(out, 0, size);
            if (job->part == CODES) memset(sums + 16 * band, 0, 16);
        }
        in += rows * job->columns * float_size(job->type);
        out += size;
    }
    return magnitude_as_float(job->type, greatest);
}

INLINE float largest_of(int type, const uint8_t *in, size_t count) {
    uint32_t bits;
    find_extremes(type == F32, 0, &bits, NULL, in, 1, count);
    return magnitude_as_float(type, bits);
}

AVX2 static float quantize_avx2(const struct quantizing *job, uint8_t *out, uint8_t *sums, const uint8_t *in, void *scratch) {
    return quantize_bands(job, out, sums, in, scratch);
}

float quantize_rows(int vector, const struct quantizing *job, uint8_t *out, uint8_t *sums, const uint8_t *in, void *scratch) {
    return vector && has_avx2() ? quantize_avx2(job, out, sums, in, scratch) : quantize_bands(job, out, sums, in, scratch);
}

AVX2 static float largest_avx2(int type, const uint8_t *in, size_t count) { return largest_of(type, in, count); }

float largest_magnitude(int vector, int type, const uint8_t *in, size_t count) {
    return vector && has_avx2() ? largest_avx2(type, in, count) : largest_of(type, in, count);
}
