/* The Python module `loops`. It takes buffers itself, since ctypes costs more per call than a kernel on one request. */
#include <Python.h>
#include <math.h>

#include "loops.h"

#define MOST_ARGUMENTS 6

static Array array_of(const Py_buffer *view) {
    int64_t columns = 1;
    for (int axis = 1; axis < view->ndim; axis++) columns *= view->shape[axis];
    return (Array){view->buf, view->ndim ? view->shape[0] : 1, columns};
}

/* `sizes` has a digit for each argument: the bytes of one element. The last argument is written to. */
static PyObject *run(Kernel *kernel, const char *sizes, PyObject *const *objects, Py_ssize_t count) {
    if (count != (Py_ssize_t)strlen(sizes)) return PyErr_Format(PyExc_TypeError, "Wrong number of arrays.");
    Py_buffer views[MOST_ARGUMENTS];
    Array arrays[MOST_ARGUMENTS];
    int held = 0;
    for (; held < count && !PyErr_Occurred(); held++) {
        if (PyObject_GetBuffer(objects[held], views + held, held == count - 1 ? PyBUF_CONTIG : PyBUF_CONTIG_RO)) break;
        if (views[held].itemsize != sizes[held] - '0')
            PyErr_Format(PyExc_TypeError, "Array %d has a wrong type.", held);
        arrays[held] = array_of(views + held);
    }
    if (!PyErr_Occurred() && !kernel(arrays)) PyErr_NoMemory();
    while (held--) PyBuffer_Release(views + held);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* NaN for a value that is null or not finite. For one that is no number, it also clears `is_plain`. */
static double number_of(PyObject *value, char *is_plain) {
    if (PyFloat_CheckExact(value)) return isinf(PyFloat_AS_DOUBLE(value)) ? NAN : PyFloat_AS_DOUBLE(value);
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        const double number = PyLong_AsDouble(value);
        if (!PyErr_Occurred()) return number;
        PyErr_Clear(); /* it is too large */
    }
    if (value != Py_None) *is_plain = 0;
    return NAN;
}

/* The field that the last item had in some place. Items mostly have the very same key objects, in the same order. */
typedef struct {
    PyObject *name;
    Py_ssize_t wanted_at; /* or below 0 */
} Field;

#define REMEMBERED_FIELDS 512

static void read_items(PyObject *items, PyObject *wanted, double *numbers, char *are_plain, PyObject *names) {
    Field fields[REMEMBERED_FIELDS] = {0};
    const Py_ssize_t count = PyList_GET_SIZE(items);
    for (Py_ssize_t row = 0; row < count; row++) {
        PyObject *item = PyList_GET_ITEM(items, row), *name, *value;
        for (Py_ssize_t next = 0, place = 0; PyDict_Next(item, &next, &name, &value); place++) {
            Field *field = fields + place % REMEMBERED_FIELDS;
            if (field->name != name) {
                PyObject *index = PyDict_GetItemWithError(wanted, name);
                *field = (Field){name, index ? PyLong_AsSsize_t(index) : -1};
                if (PyErr_Occurred() || PySet_Add(names, name)) return;
            }
            if (field->wanted_at >= 0 && field->wanted_at < PyDict_GET_SIZE(wanted))
                numbers[field->wanted_at * count + row] = number_of(value, are_plain + field->wanted_at);
        }
    }
}

/* This kernel reads Python's own objects: a list of dicts, and the wanted names. It fills the parts of `ReadFields`. */
static PyObject *call_read_fields(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    if (count != 5 || !PyList_Check(objects[0]) || !PyDict_Check(objects[1]))
        return PyErr_Format(PyExc_TypeError, "Give a list, a dict, two arrays and a set.");
    const Py_ssize_t items = PyList_GET_SIZE(objects[0]), wanted = PyDict_GET_SIZE(objects[1]);
    Py_buffer numbers = {0}, are_plain = {0};
    if (!PyObject_GetBuffer(objects[2], &numbers, PyBUF_CONTIG))
        PyObject_GetBuffer(objects[3], &are_plain, PyBUF_CONTIG);
    if (!PyErr_Occurred() && (numbers.len != wanted * items * (Py_ssize_t)sizeof(double) || are_plain.len != wanted))
        PyErr_Format(PyExc_TypeError, "The arrays have wrong sizes.");
    if (!PyErr_Occurred()) read_items(objects[0], objects[1], numbers.buf, are_plain.buf, objects[4]);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&are_plain);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define WRAP(kernel, sizes)                                                                                            \
    static PyObject *call_##kernel(PyObject *module, PyObject *const *objects, Py_ssize_t count) {                     \
        return run(kernel, sizes, objects, count);                                                                     \
    }
#define METHOD(kernel) {#kernel, (PyCFunction)(void (*)(void))call_##kernel, METH_FASTCALL, NULL}

WRAP(find, "888")
WRAP(interpolate, "8884")
WRAP(add_row_hashes, "4888")
WRAP(to_float16, "42")
WRAP(page_ranks, "4844")
WRAP(shared_share, "8884")
WRAP(mean_cosine, "4884")
WRAP(history_overlap, "888884")
WRAP(history_cosines, "44884")

static PyMethodDef methods[] = {
    METHOD(find),
    METHOD(interpolate),
    METHOD(add_row_hashes),
    METHOD(read_fields),
    METHOD(to_float16),
    METHOD(page_ranks),
    METHOD(shared_share),
    METHOD(mean_cosine),
    METHOD(history_overlap),
    METHOD(history_cosines),
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "loops", .m_methods = methods};

PyMODINIT_FUNC PyInit_loops(void) { return PyModuleDef_Init(&definition); }
