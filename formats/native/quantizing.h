/* Quantizes bands of rows without calibration. formats/ops/quantization/portable_quantize.py is the authority for every byte. */
#ifndef WEIGHTCAST_QUANTIZING_H
#define WEIGHTCAST_QUANTIZING_H

#include "kernels.h"

/* The orders must match `Method` and `Part` in formats/ops/quantization/grid.py. */
enum quantizing_method { TO_FP8, TO_FP8_BY_INVERSE, TO_INT8, TO_UINT8, TO_UINT4, TO_UINT4_ASYMMETRIC, TO_NVFP4, TO_MXFP4, QUANTIZING_METHODS };
enum quantized_part { CODES, SCALES, ZERO_POINTS, QUANTIZED_PARTS };

/* Where rows don't share scales, a band has as many of them as share a word of zero points. */
#define LEAST_BAND_ROWS 8

struct quantizing {
    int type, method, part; /* `type` is F32, F16 or BF16. */
    /* `height` rows and `width` columns share a scale. `width` divides `columns`. */
    size_t rows, columns, height, width;
    float global_scale;
};

INLINE size_t quantizing_band_rows(const struct quantizing *job) { return job->height > 1 ? job->height : LEAST_BAND_ROWS; }
INLINE size_t quantizing_scratch_bytes(const struct quantizing *job) {
    return 4 * sizeof(float) * quantizing_band_rows(job) * (job->columns / job->width);
}
size_t quantized_bytes(const struct quantizing *job, size_t rows);

/* Writes one part of the result. For CODES, `sums` gets two doubles for each band: the sum of the squared errors, and
 * that of the squared weights. Both functions return the largest magnitude, which is NaN if any value is. */
float quantize_rows(int vector, const struct quantizing *job, uint8_t *out, uint8_t *sums, const uint8_t *in, void *scratch);
float largest_magnitude(int vector, int type, const uint8_t *in, size_t count);

#endif
