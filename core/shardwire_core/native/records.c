/* Makes `bytes` objects: by cutting a buffer into records, or blank, to be filled afterwards. */

#include "loops.h"

/* A reply has left the CPU's cache by the time it is cut, and making each record stalls the
 * processor's own prefetching. */
#define AHEAD_BYTES 2048

static PyObject *cut(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer buffer;
    Py_ssize_t start;
    Ints sizes;
    if (!PyArg_ParseTuple(arguments, "y*nO&", &buffer, &start, to_ints, &sizes)) return NULL;
    PyObject *list = PyList_New(sizes.count);
    Py_ssize_t fetched = 0;
    for (Py_ssize_t at = 0; list && at < sizes.count; at++) {
        int64_t size = int_at(&sizes, at);
        PyObject *record =
            start < 0 || size < 0 || size > buffer.len - start
                ? PyErr_Format(PyExc_ValueError, "%zd bytes hold no %lld from byte %zd on.",
                               buffer.len, (long long)size, start)
                : PyBytes_FromStringAndSize((const char *)buffer.buf + start, size);
        if (!record || PyList_SetItem(list, at, record)) {
            Py_CLEAR(list);
            break;
        }
        start += size;
        if (fetched < start) fetched = start;
        for (; fetched < buffer.len && fetched - start < AHEAD_BYTES; fetched += CACHE_LINE_BYTES)
            __builtin_prefetch((const char *)buffer.buf + fetched);
    }
    PyBuffer_Release(&buffer);
    PyBuffer_Release(&sizes.view);
    return list;
}

/* Lends out a `bytes` as a writable buffer, and keeps it alive meanwhile. */
typedef struct {
    PyObject_HEAD
    PyObject *bytes;
} Blank;

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "n", &size)) return NULL;
    if (size < 0) return PyErr_Format(PyExc_ValueError, "A size is negative.");
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !(((Blank *)self)->bytes = PyBytes_FromStringAndSize(NULL, size))) Py_CLEAR(self);
    return self;
}

static void destroy(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    Py_XDECREF(((Blank *)self)->bytes);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int lend(PyObject *self, Py_buffer *view, int flags) {
    PyObject *bytes = ((Blank *)self)->bytes;
    return PyBuffer_FillInfo(view, self, PyBytes_AsString(bytes), PyBytes_Size(bytes), 0, flags);
}

static PyObject *get_bytes(PyObject *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(((Blank *)self)->bytes);
}

static PyGetSetDef properties[] = {{"bytes", get_bytes, NULL, NULL, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_getset, properties},
    {Py_bf_getbuffer, lend},
    {0},
};

PyType_Spec blank_spec = {
    "shardwire_core.native._loops.Blank", sizeof(Blank), 0, Py_TPFLAGS_DEFAULT, slots};
PyMethodDef records_functions[] = {{"cut", cut, METH_VARARGS, NULL}, {0}};
