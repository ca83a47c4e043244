/* Multiplies rows of F32 values by one scale for each block. */
#include "kernels.h"

typedef float __attribute__((aligned(1), may_alias)) loose_f32;

void scale_blocks(uint8_t *values, const uint8_t *scales, struct blocks blocks) {
    const int64_t across = (blocks.first_column + blocks.columns - 1) / blocks.width + 1;
    for (int64_t row = 0; row < blocks.rows; row++) {
        loose_f32 *line = (loose_f32 *)values + row * blocks.columns;
        const loose_f32 *scale = (const loose_f32 *)scales + (blocks.first_row + row) / blocks.height * across;
        for (int64_t start = 0, end = blocks.width - blocks.first_column; start < blocks.columns; start = end, end += blocks.width) {
            const float factor = *scale++;
            const int64_t stop = end < blocks.columns ? end : blocks.columns;
            for (int64_t i = start; i < stop; i++) {
                /* The sign and payload of a product's NaN differ between CPUs. */
                const float product = line[i] * factor;
                line[i] = product == product ? product : __builtin_nanf("");
            }
        }
    }
}
