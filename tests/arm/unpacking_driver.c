/* Runs the unpacking kernel on each call that it finds on standard input, and writes the result and the counts. */
#include <stdio.h>
#include <stdlib.h>

#include "unpacking.h"

enum { DATA, LEVELS, SCALES, ZEROS, BIASES, GROUPS, BUFFERS };

struct call {
    int64_t vector, out_size, sizes[BUFFERS];
    int64_t packing, bits, columns, band_rows, band_bytes, flip, offset, across, height, width, first_row;
    int64_t divides, product_type;
    double factor, addend;
    int64_t target, saturate, counts_overflow;
};

int main(void) {
    struct call c;
    while (fread(&c, sizeof c, 1, stdin)) {
        void *in[BUFFERS] = {0};
        uint8_t *out = malloc((size_t)c.out_size);
        for (int i = 0; i < BUFFERS; i++)
            if (c.sizes[i] && !fread(in[i] = malloc((size_t)c.sizes[i]), (size_t)c.sizes[i], 1, stdin)) return 1;
        const int64_t count = c.out_size / (int64_t)float_size((int)c.target);
        const struct codes codes = {in[DATA], c.sizes[DATA], count, c.columns, c.band_rows, c.band_bytes,
                                    (int)c.packing, (int)c.bits, in[LEVELS], (int)c.flip, (int)c.offset, c.sizes[LEVELS] > 4 << c.bits};
        const struct factors factors = {in[SCALES], in[ZEROS], in[BIASES], in[GROUPS], c.across, c.height, c.width, c.first_row,
                                        (int)c.divides, (int)c.product_type, (float)c.factor, (float)c.addend};
        struct cast cast = {F32, (int)c.target, (int)c.saturate, 0, 0};
        if (!unpack_codes((int)c.vector, out, codes, factors, &cast, (int)c.counts_overflow)) return 1;
        const uint64_t counts[] = {cast.overflowed, cast.flushed};
        if (!fwrite(out, (size_t)c.out_size, 1, stdout) || !fwrite(counts, sizeof counts, 1, stdout)) return 1;
        for (int i = 0; i < BUFFERS; i++) free(in[i]);
        free(out);
    }
    return 0;
}
