/* The bindings of the kernels that quantize. */
#include "bindings.h"

#include <stdlib.h>

#include "quantizing.h"

#define MOST_BAND_ROWS 1024

static int is_weight_type(int type) { return type == F32 || type == F16 || type == BF16; }

/* Returns why the job can't be run on buffers of these sizes, or NULL if it can. Also sets its number of rows. */
static const char *fault_of(struct quantizing *job, size_t out_size, size_t sums_size, size_t in_size) {
    const int is_asymmetric = job->method == TO_UINT4_ASYMMETRIC;
    if (!is_weight_type(job->type) || (unsigned)job->method >= QUANTIZING_METHODS) return "no such type or method";
    if ((unsigned)job->part >= QUANTIZED_PARTS || (job->part == ZERO_POINTS && !is_asymmetric)) return "no such part";
    if (job->height < 1 || job->height > (is_asymmetric ? 1 : MOST_BAND_ROWS) || job->width < 1 ||
        job->columns % job->width || (job->method >= TO_UINT4 && job->columns % 2))
        return "the groups don't fit the rows";
    const size_t size = float_size(job->type);
    if (job->columns < 1 || job->columns > in_size / size || in_size % (job->columns * size)) return "the weights must be whole rows";
    job->rows = in_size / size / job->columns;
    const size_t bands = (job->rows - 1) / quantizing_band_rows(job) + 1;
    if (out_size != quantized_bytes(job, job->rows) || sums_size != (job->part == CODES ? 16 * bands : 0))
        return "the buffers don't match the weights";
    return NULL;
}

static PyObject *run_quantize(int vector, struct quantizing *job, Py_buffer *out, Py_buffer *sums, Py_buffer *in) {
    const char *fault = fault_of(job, (size_t)out->len, (size_t)sums->len, (size_t)in->len);
    if (fault) return refuse(fault);
    void *scratch = malloc(quantizing_scratch_bytes(job));
    if (!scratch) return PyErr_NoMemory();
    double largest;
    BEGIN_FLOAT_KERNEL
    largest = quantize_rows(vector, job, out->buf, sums->buf, in->buf, scratch);
    END_FLOAT_KERNEL
    free(scratch);
    return PyFloat_FromDouble(largest);
}

static PyObject *py_quantize_rows(PyObject *module, PyObject *arguments) {
    Py_buffer out, sums, in, global_scale;
    Py_ssize_t columns, height, width;
    struct quantizing job = {0};
    int vector;
    if (!PyArg_ParseTuple(arguments, "w*w*y*iiinnny*p", &out, &sums, &in, &job.type, &job.method, &job.part, &columns, &height,
                          &width, &global_scale, &vector))
        return NULL;
    job.columns = (size_t)columns;
    job.height = (size_t)height;
    job.width = (size_t)width;
    if (global_scale.len == 4) job.global_scale = *(const loose_f32 *)global_scale.buf;
    const int has_its_scale = global_scale.len == (job.method == TO_NVFP4 ? 4 : 0);
    PyObject *result = has_its_scale ? run_quantize(vector, &job, &out, &sums, &in) : refuse("only NVFP4 has a global scale");
    PyBuffer_Release(&out);
    PyBuffer_Release(&sums);
    PyBuffer_Release(&in);
    PyBuffer_Release(&global_scale);
    return result;
}

static PyObject *py_largest_magnitude(PyObject *module, PyObject *arguments) {
    Py_buffer in;
    int type, vector;
    double largest = 0;
    if (!PyArg_ParseTuple(arguments, "y*ip", &in, &type, &vector)) return NULL;
    const int fits = is_weight_type(type) && (size_t)in.len % float_size(type) == 0;
    if (fits) {
        BEGIN_FLOAT_KERNEL
        largest = largest_magnitude(vector, type, in.buf, (size_t)in.len / float_size(type));
        END_FLOAT_KERNEL
    }
    PyBuffer_Release(&in);
    return fits ? PyFloat_FromDouble(largest) : refuse("the weights must be whole values of F32, F16 or BF16");
}

PyMethodDef quantizing_methods[] = {
    {"quantize_rows", py_quantize_rows, METH_VARARGS, NULL},
    {"largest_magnitude", py_largest_magnitude, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
