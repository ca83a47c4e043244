/* Multiplies rows of F32 values by one scale for each block. */
#include <float.h>

#include "kernels.h"

/* An FP8 value times a factor within these bounds can neither overflow nor vanish. */
#define SMALLEST_SAFE_FACTOR 0x1p-100f
#define LARGEST_SAFE_FACTOR 0x1p100f

static void scale_and_count(loose_f32 *values, int64_t count, float factor, struct scaling *scaling) {
    for (int64_t i = 0; i < count; i++) {
        float product = values[i] * factor;
        if (__builtin_isinf(product) && __builtin_isfinite(values[i]) && __builtin_isfinite(factor)) {
            scaling->overflowed++;
            if (scaling->saturate) product = __builtin_copysignf(FLT_MAX, product);
        }
        scaling->flushed += product == 0 && values[i] != 0 && factor != 0;
        values[i] = with_plain_nan(product);
    }
}

void scale_blocks(uint8_t *values, const uint8_t *scales, struct blocks blocks, struct scaling *scaling) {
    const int64_t across = (blocks.first_column + blocks.columns - 1) / blocks.width + 1;
    for (int64_t row = 0; row < blocks.rows; row++) {
        loose_f32 *line = (loose_f32 *)values + row * blocks.columns;
        const loose_f32 *scale = (const loose_f32 *)scales + (blocks.first_row + row) / blocks.height * across;
        for (int64_t start = 0, end = blocks.width - blocks.first_column; start < blocks.columns; start = end, end += blocks.width) {
            const float factor = *scale++, magnitude = __builtin_fabsf(factor);
            const int64_t stop = end < blocks.columns ? end : blocks.columns;
            if (magnitude >= SMALLEST_SAFE_FACTOR && magnitude <= LARGEST_SAFE_FACTOR)
                for (int64_t i = start; i < stop; i++) line[i] = with_plain_nan(line[i] * factor);
            else
                scale_and_count(line + start, stop - start, factor, scaling);
        }
    }
}
