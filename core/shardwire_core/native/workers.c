/* What a loader's workers need, and Python does not offer. */

#include "loops.h"

#include <dlfcn.h>
#include <sys/mman.h>

static PyObject *map_shared(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "in", &descriptor, &size)) return NULL;
    /* The file goes over an anonymous mmap object, which exports the memory and later unmaps it. */
    PyObject *maker = PyImport_ImportModule("mmap");
    PyObject *memory = maker ? PyObject_CallMethod(maker, "mmap", "in", -1, size) : NULL;
    Py_XDECREF(maker);
    Py_buffer view;
    if (!memory || PyObject_GetBuffer(memory, &view, PyBUF_WRITABLE)) {
        Py_XDECREF(memory);
        return NULL;
    }
    void *mapped = mmap(view.buf, (size_t)view.len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                        descriptor, 0);
    int error = errno;
    PyBuffer_Release(&view);
    if (mapped != MAP_FAILED) return memory;
    Py_DECREF(memory);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *use_one_openmp_thread(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    if (!PyArg_ParseTuple(arguments, "y", &path)) return NULL;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        void *symbol = dlsym(library, "omp_set_num_threads"); /* also in those that it needs */
        void (*limit)(int);
        memcpy(&limit, &symbol, sizeof limit);
        if (limit) limit(1);
        dlclose(library);
    }
    Py_RETURN_NONE;
}

PyMethodDef workers_functions[] = {
    {"map_shared", map_shared, METH_VARARGS, NULL},
    {"use_one_openmp_thread", use_one_openmp_thread, METH_VARARGS, NULL},
    {0},
};
