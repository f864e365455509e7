/* Reads NumPy's arrays of integers through the buffer protocol, so NumPy's headers aren't needed. */

#include "loops.h"

int to_ints(PyObject *object, void *address) {
    Ints *ints = address;
    if (!object) { /* a later argument was refused */
        PyBuffer_Release(&ints->view);
        return 0;
    }
    if (PyObject_GetBuffer(object, &ints->view, PyBUF_RECORDS_RO)) return 0;
    const char *format = ints->view.format ? ints->view.format : "B";
    format += *format == '<' || *format == '=' || *format == '@';
    if (ints->view.ndim != 1 || ints->view.itemsize != 8 || strlen(format) != 1 ||
        !strchr("lqLQ", *format)) {
        PyBuffer_Release(&ints->view);
        PyErr_SetString(PyExc_TypeError, "Expected a one-dimensional array of 64-bit integers.");
        return 0;
    }
    ints->count = ints->view.len / 8;
    ints->stride = ints->view.strides ? ints->view.strides[0] : 8;
    return Py_CLEANUP_SUPPORTED;
}
