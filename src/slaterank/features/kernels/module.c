/* The Python module `loops`. It takes buffers itself, since ctypes costs more per call than a kernel on one request. */
#include <Python.h>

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

#define WRAP(kernel, sizes)                                                                                            \
    static PyObject *call_##kernel(PyObject *module, PyObject *const *objects, Py_ssize_t count) {                     \
        return run(kernel, sizes, objects, count);                                                                     \
    }
#define METHOD(kernel) {#kernel, (PyCFunction)(void (*)(void))call_##kernel, METH_FASTCALL, NULL}

WRAP(find, "888")
WRAP(interpolate, "8884")
WRAP(to_float16, "42")
WRAP(page_ranks, "4844")
WRAP(shared_share, "8884")
WRAP(mean_cosine, "4884")
WRAP(history_overlap, "888884")
WRAP(history_cosines, "44884")

static PyMethodDef methods[] = {
    METHOD(find),
    METHOD(interpolate),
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
