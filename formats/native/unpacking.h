/* Turns the packed codes of a quantized matrix into floats. ops/codes.py describes the layouts and the arithmetic. */
#ifndef WEIGHTCAST_UNPACKING_H
#define WEIGHTCAST_UNPACKING_H

#include "kernels.h"

/* The order must match Packing in ops/codes.py. */
enum packing { ALONG, ALONG_HIGH_FIRST, ALONG_IN_WORDS, DOWN, DOWN_IN_WORDS, DOWN_INTERLEAVED, PACKINGS };

/* `count` codes in rows of `columns`, of which the last may be short. */
struct codes {
    const uint8_t *data;
    int64_t size, count, columns;
    /* A band is the fewest rows that can be unpacked alone. */
    int64_t band_rows, band_bytes;
    int packing, bits;
    /* A code stands for its entry in `levels`, or without that table for (code ^ flip) - offset. */
    const loose_f32 *levels;
    int flip, offset;
    /* Whether `levels` holds a table for each row. */
    int has_levels_by_row;
};

/* Grids with `across` entries to a row, each of which serves `height` rows and `width` columns. Any may be NULL. */
struct factors {
    const loose_f32 *scales, *zeros, *biases;
    /* Each column's place in a row of the grids, which overrides `width`. */
    const loose_u32 *groups;
    int64_t across, height, width, first_row;
    int divides, product_type;
    float factor, addend;
};

/* Writes the values as `cast->target`, and adds to the counts in `cast`. Returns 0 if a group lies outside the grids. */
int unpack_codes(int vector, uint8_t *out, struct codes codes, struct factors factors, struct cast *cast, int counts_overflow);

#endif
