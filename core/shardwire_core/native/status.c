/* Compares the status of many files with what it was. */

#include "loops.h"

#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

#define FIELDS 4

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

static bool is_same(int64_t descriptor, const char *path, const Ints *statuses, Py_ssize_t row) {
    struct stat status;
    if (descriptor < 0 ? !path || stat(path, &status)
                       : descriptor > INT_MAX || fstat((int)descriptor, &status))
        return false;
    uint64_t found[FIELDS] = {status.st_ino, (uint64_t)status.st_size, nanoseconds(status.st_mtim),
                              nanoseconds(status.st_ctim)};
    for (int field = 0; field < FIELDS; field++)
        if (found[field] != (uint64_t)int_at(statuses, FIELDS * row + field)) return false;
    return true;
}

static PyObject *same_status(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Ints descriptors, starts, statuses;
    PyObject *paths; /* bytes, which cannot change, and have a zero after their end */
    if (!PyArg_ParseTuple(arguments, "O&SO&O&", to_ints, &descriptors, &paths, to_ints, &starts,
                          to_ints, &statuses))
        return NULL;
    PyObject *flags = starts.count == descriptors.count && statuses.count == FIELDS * starts.count
                          ? PyBytes_FromStringAndSize(NULL, starts.count)
                          : PyErr_Format(PyExc_ValueError, "Each file needs a path and a status.");
    if (flags) {
        char *same = PyBytes_AsString(flags), *text = PyBytes_AsString(paths);
        uint64_t size = (uint64_t)PyBytes_Size(paths);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < starts.count; at++) {
            uint64_t start = (uint64_t)int_at(&starts, at);
            const char *path = start < size ? text + start : NULL;
            same[at] = is_same(int_at(&descriptors, at), path, &statuses, at);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&descriptors.view);
    PyBuffer_Release(&starts.view);
    PyBuffer_Release(&statuses.view);
    return flags;
}

PyMethodDef status_functions[] = {{"same_status", same_status, METH_VARARGS, NULL}, {0}};
