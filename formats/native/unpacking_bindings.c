/* The binding of the kernel that unpacks quantized weights. */
#include "bindings.h"
#include "unpacking.h"

/* No product of two sizes below this can overflow. */
#define MOST_SIZE (1ll << 30)

enum { OUT, DATA, LEVELS, SCALES, ZEROS, BIASES, GROUPS, BUFFERS };

static int is_size(int64_t size) { return size >= 1 && size <= MOST_SIZE; }

/* The bytes from the start of the codes to the end of the last that is read. */
static int64_t bytes_needed(const struct codes *codes, int64_t rows) {
    const int64_t before = (rows - 1) / codes->band_rows * codes->band_bytes;
    const int64_t last_rows = (rows - 1) % codes->band_rows + 1, last_columns = codes->count - (rows - 1) * codes->columns;
    if (codes->packing >= DOWN) return before + (last_rows * codes->bits + 31) / 32 * 4 * codes->columns;
    if (codes->packing == ALONG_IN_WORDS) return before + ((last_columns - 1) / (32 / codes->bits) + 1) * 4;
    return before + (last_columns * codes->bits + 7) / 8;
}

static int codes_fit(const struct codes *codes, int64_t rows, const Py_buffer *levels) {
    if ((unsigned)codes->packing >= PACKINGS || codes->bits < 1 || codes->bits > 8) return 0;
    if (codes->bits != 4 && (codes->packing == ALONG_HIGH_FIRST || codes->packing == DOWN_INTERLEAVED)) return 0;
    const int most_rows = codes->packing < DOWN ? 1 : codes->packing == DOWN ? 32 : 32 / codes->bits;
    if (codes->band_rows < 1 || codes->band_rows > most_rows || !is_size(codes->band_bytes)) return 0;
    if ((unsigned)codes->flip > 255 || codes->offset < -256 || codes->offset > 256) return 0;
    const int64_t table_bytes = 4 << codes->bits, tables = codes->has_levels_by_row ? rows : 1;
    if (levels->buf && (levels->len % table_bytes || levels->len / table_bytes != tables)) return 0;
    /* A whole band must fit its own bytes, and the last band the data. */
    struct codes band = *codes;
    band.count = codes->band_rows * codes->columns;
    if (bytes_needed(&band, band.band_rows) > codes->band_bytes) return 0;
    return (rows - 1) / codes->band_rows <= codes->size / codes->band_bytes && bytes_needed(codes, rows) <= codes->size;
}

static int factors_fit(const struct factors *factors, int64_t rows, int64_t columns, const Py_buffer *buffers) {
    if (!is_size(factors->across) || !is_size(factors->width) || factors->height < 1 || factors->height > INT64_MAX / 2) return 0;
    if (factors->first_row < 0 || factors->first_row >= factors->height) return 0;
    if (!factors->scales) return !factors->zeros && !factors->biases && !factors->groups;
    if (factors->groups ? buffers[GROUPS].len != 4 * columns : factors->across * factors->width < columns) return 0;
    const int64_t grid_rows = (factors->first_row + rows - 1) / factors->height + 1, row_bytes = 4 * factors->across;
    for (int grid = SCALES; grid <= BIASES; grid++)
        if (buffers[grid].buf && (buffers[grid].len % row_bytes || buffers[grid].len / row_bytes != grid_rows)) return 0;
    return 1;
}

static PyObject *run_unpacking(int vector, Py_buffer *buffers, struct codes codes, struct factors factors, struct cast cast, int counts_overflow) {
    if ((unsigned)cast.target >= FLOAT_TYPES) return refuse("no such type");
    const int64_t item_size = (int64_t)float_size(cast.target);
    codes.data = buffers[DATA].buf, codes.size = buffers[DATA].len, codes.levels = buffers[LEVELS].buf;
    codes.count = buffers[OUT].len / item_size;
    factors.scales = buffers[SCALES].buf, factors.zeros = buffers[ZEROS].buf, factors.biases = buffers[BIASES].buf;
    factors.groups = buffers[GROUPS].buf;
    if (!codes.count || buffers[OUT].len % item_size || !is_size(codes.columns)) return refuse("the output must hold some whole values");
    const int64_t rows = (codes.count - 1) / codes.columns + 1;
    codes.has_levels_by_row = codes.levels && (unsigned)codes.bits <= 8 && buffers[LEVELS].len > 4 << codes.bits;
    if (!codes_fit(&codes, rows, &buffers[LEVELS])) return refuse("the codes don't match the output");
    if (!factors_fit(&factors, rows, codes.columns, buffers)) return refuse("the scales don't match the codes");
    int groups_fit;
    BEGIN_FLOAT_KERNEL
    groups_fit = unpack_codes(vector, buffers[OUT].buf, codes, factors, &cast, counts_overflow);
    END_FLOAT_KERNEL
    if (!groups_fit) Py_RETURN_NONE;
    return Py_BuildValue("KK", (unsigned long long)cast.overflowed, (unsigned long long)cast.flushed);
}

static PyObject *py_unpack_codes(PyObject *module, PyObject *arguments) {
    Py_buffer buffers[BUFFERS];
    struct codes codes = {0};
    struct factors factors = {0};
    struct cast cast = {.source = F32};
    long long columns, band_rows, band_bytes, across, height, width, first_row;
    int vector, counts_overflow;
    if (!PyArg_ParseTuple(arguments, "pw*y*z*z*z*z*z*(iiLLLii)(LLLL)(piff)(ipp)", &vector, &buffers[OUT], &buffers[DATA],
                          &buffers[LEVELS], &buffers[SCALES], &buffers[ZEROS], &buffers[BIASES], &buffers[GROUPS],
                          &codes.packing, &codes.bits, &columns, &band_rows, &band_bytes, &codes.flip, &codes.offset,
                          &across, &height, &width, &first_row,
                          &factors.divides, &factors.product_type, &factors.factor, &factors.addend,
                          &cast.target, &cast.saturate, &counts_overflow))
        return NULL;
    codes.columns = columns, codes.band_rows = band_rows, codes.band_bytes = band_bytes;
    factors.across = across, factors.height = height, factors.width = width, factors.first_row = first_row;
    PyObject *result = run_unpacking(vector, buffers, codes, factors, cast, counts_overflow);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&buffers[i]);
    return result;
}

PyMethodDef unpacking_methods[] = {
    {"unpack_codes", py_unpack_codes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
