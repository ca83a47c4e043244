/* The Python bindings of merging.c. */
#include "bindings.h"
#include "merging.h"

/* Whether the buffer has exactly this many rows and columns of F32 values. `columns` is positive. */
static int holds(const Py_buffer *buffer, Py_ssize_t rows, Py_ssize_t columns) {
    return buffer->len % 4 == 0 && buffer->len / 4 % columns == 0 && buffer->len / 4 / columns == rows;
}

static PyObject *py_add_product(PyObject *module, PyObject *arguments) {
    Py_buffer values, weights, left, right, scratch;
    Py_ssize_t columns, rank;
    struct product product = {0};
    int vector, finite = 0;
    if (!PyArg_ParseTuple(arguments, "w*y*py*y*w*nnfffp", &values, &weights, &product.bf16_weights, &left, &right, &scratch,
                          &columns, &rank, &product.scale, &product.coarseness, &product.smallest_normal, &vector))
        return NULL;
    const Py_ssize_t rows = columns > 0 ? values.len / 4 / columns : 0;
    const int fits = columns > 0 && rank > 0 && holds(&values, rows, columns) && holds(&left, rows, rank) &&
                     holds(&right, rank, columns) && scratch.len / PRODUCT_SCRATCH_BYTES >= rank &&
                     weights.len == values.len >> product.bf16_weights;
    if (fits) {
        product.rows = (size_t)rows, product.columns = (size_t)columns, product.rank = (size_t)rank;
        BEGIN_FLOAT_KERNEL
        finite = add_product(vector, values.buf, weights.buf, left.buf, right.buf, scratch.buf, product);
        END_FLOAT_KERNEL
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    PyBuffer_Release(&scratch);
    return fits ? PyBool_FromLong(finite) : refuse("the factors don't match the matrix");
}

static PyObject *py_add_and_divide(PyObject *module, PyObject *arguments) {
    Py_buffer totals, values;
    float divisor;
    int bf16, vector, finite = 0;
    if (!PyArg_ParseTuple(arguments, "w*y*pfp", &totals, &values, &bf16, &divisor, &vector)) return NULL;
    const int fits = totals.len >> bf16 == values.len && totals.len % 4 == 0;
    if (fits) {
        BEGIN_FLOAT_KERNEL
        finite = add_and_divide(vector, totals.buf, values.buf, bf16, (size_t)totals.len / 4, divisor);
        END_FLOAT_KERNEL
    }
    PyBuffer_Release(&totals);
    PyBuffer_Release(&values);
    return fits ? PyBool_FromLong(finite) : refuse("the buffers must hold the same number of whole values");
}

/* Completes `lines`, and returns whether `sums` has one F64 for each. */
static int lines_fit(struct lines *lines, const Py_buffer *values, Py_ssize_t columns, const Py_buffer *sums) {
    if (columns < 1 || !holds(values, values->len / 4 / columns, columns)) return 0;
    lines->rows = (size_t)(values->len / 4 / columns), lines->columns = (size_t)columns;
    return holds(sums, (Py_ssize_t)(lines->by_columns ? lines->columns : lines->rows), 2);
}

static PyObject *py_sum_squares(PyObject *module, PyObject *arguments) {
    Py_buffer sums, values;
    Py_ssize_t columns;
    struct lines lines;
    int vector;
    if (!PyArg_ParseTuple(arguments, "w*y*npp", &sums, &values, &columns, &lines.by_columns, &vector)) return NULL;
    const int fits = lines_fit(&lines, &values, columns, &sums);
    if (fits) {
        BEGIN_FLOAT_KERNEL
        sum_squares(vector, sums.buf, values.buf, lines);
        END_FLOAT_KERNEL
    }
    PyBuffer_Release(&sums);
    PyBuffer_Release(&values);
    return fits ? Py_NewRef(Py_None) : refuse("the sums don't match the lines");
}

static PyObject *py_set_lengths(PyObject *module, PyObject *arguments) {
    Py_buffer out, values, lengths, sums;
    Py_ssize_t columns;
    struct lines lines;
    int vector, finite = 0;
    if (!PyArg_ParseTuple(arguments, "w*y*y*w*npp", &out, &values, &lengths, &sums, &columns, &lines.by_columns, &vector)) return NULL;
    const int fits = lines_fit(&lines, &values, columns, &sums) && out.len == values.len && lengths.len == sums.len / 2;
    if (fits) {
        BEGIN_FLOAT_KERNEL
        finite = set_lengths(vector, out.buf, values.buf, lengths.buf, sums.buf, lines);
        END_FLOAT_KERNEL
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&values);
    PyBuffer_Release(&lengths);
    PyBuffer_Release(&sums);
    return fits ? PyBool_FromLong(finite) : refuse("the sums or lengths don't match the lines");
}

PyMethodDef merging_methods[] = {
    {"add_product", py_add_product, METH_VARARGS, NULL},
    {"add_and_divide", py_add_and_divide, METH_VARARGS, NULL},
    {"sum_squares", py_sum_squares, METH_VARARGS, NULL},
    {"set_lengths", py_set_lengths, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
