/* Runs one kernel of merging.c on the values of standard input: `KERNEL ROWS COLUMNS NUMBER [COARSENESS]`.
 * They are F32, except that a coarseness comes with BF16 weights. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "merging.h"

static uint8_t in[1 << 20], out[1 << 20], scratch[1 << 20];

int main(int count, char **words) {
    const size_t rows = (size_t)atoi(words[2]), columns = (size_t)atoi(words[3]), number = (size_t)atoi(words[4]);
    const size_t size = 4 * rows * columns;
    const int coarseness = count > 5 ? atoi(words[5]) : 0;
    if (!fread(in, 1, sizeof in, stdin)) return 2;
    const uint8_t *next = in + (coarseness ? size / 2 : size);
    memcpy(out, in, size);
    int finite;
    if (!strcmp(words[1], "product")) {
        const struct product product = {rows, columns, number, 0.75f, (float)coarseness, 0x1p-126f, coarseness != 0};
        finite = add_product(1, out, in, next, next + 4 * rows * number, scratch, product);
    } else if (!strcmp(words[1], "mean")) {
        finite = add_and_divide(1, out, next, 0, rows * columns, (float)number);
    } else {
        const struct lines lines = {rows, columns, (int)number};
        sum_squares(1, scratch, in, lines);
        finite = set_lengths(1, out, in, next, scratch, lines);
    }
    fprintf(stderr, "%d", finite);
    return fwrite(out, 1, size, stdout) != size;
}
