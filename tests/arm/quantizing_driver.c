/* Quantizes standard input, and writes the result followed by the sums of its error. */
#include <stdio.h>
#include <stdlib.h>

#include "quantizing.h"

static uint8_t in[1 << 22], out[1 << 22], sums[1 << 16];

int main(int count, char **words) {
    if (count != 8) return 2;
    struct quantizing job = {atoi(words[1]), atoi(words[2]), atoi(words[3]), 0, atol(words[4]), atol(words[5]), atol(words[6]), strtof(words[7], NULL)};
    const size_t values = fread(in, float_size(job.type), sizeof in / float_size(job.type), stdin);
    job.rows = values / job.columns;
    const float largest = quantize_rows(1, &job, out, sums, in, malloc(quantizing_scratch_bytes(&job)));
    fwrite(out, 1, quantized_bytes(&job, job.rows), stdout);
    if (job.part == CODES) fwrite(sums, 16, (job.rows - 1) / quantizing_band_rows(&job) + 1, stdout);
    fprintf(stderr, "%a %a", largest, largest_magnitude(1, job.type, in, values));
    return 0;
}
