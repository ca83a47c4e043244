/* The arithmetic of adapters and averages. All values are F32 unless a comment says otherwise. */
#ifndef WEIGHTCAST_MERGING_H
#define WEIGHTCAST_MERGING_H

#include "kernels.h"

struct product {
    size_t rows, columns, rank;
    float scale;
    /* If `coarseness` is not zero, each scaled product is rounded to a 16-bit type before it is added. Its step is
     * that of an F32 which is `coarseness` times as large, and it has no exponent below that of `smallest_normal`. */
    float coarseness, smallest_normal;
    /* Most models are BF16, and widening it here saves a pass over the data. */
    int bf16_weights;
};

/* The bytes of scratch memory that add_product needs for each unit of rank. */
#define PRODUCT_SCRATCH_BYTES 1024

/* out = weights + (left · right) * scale. Each sum is a chain of fmaf from the first term to the last, on every CPU.
 * F32 weights may lie in `out` itself. Returns whether every result is finite. */
int add_product(int vector, uint8_t *out, const uint8_t *weights, const uint8_t *left, const uint8_t *right, uint8_t *scratch,
                struct product product);

/* totals = (totals + values) / divisor. The values may be BF16. Returns whether every result is finite. */
int add_and_divide(int vector, uint8_t *totals, const uint8_t *values, int bf16, size_t count, float divisor);

/* A line is a column of the matrix if `by_columns` is set, and otherwise a row. */
struct lines {
    size_t rows, columns;
    int by_columns;
};

/* Stores the sum of each line's squares, as F64. */
void sum_squares(int vector, uint8_t *sums, const uint8_t *values, struct lines lines);

/* Gives each line its new length. `sums` comes from sum_squares, and is overwritten. A line of zeros stays as it is.
 * Returns whether every result is finite. */
int set_lengths(int vector, uint8_t *out, const uint8_t *values, const uint8_t *lengths, uint8_t *sums, struct lines lines);

#endif
