/* System calls that Python lacks. The quick ones keep the GIL, which takes longer to get back. */

#include "loops.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#ifdef __linux__
#include <sys/inotify.h>
#include <sys/vfs.h>
#define FUSE_MAGIC 0x65735546
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

static PyObject *number_or_error(int result) {
    return result < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(result);
}

static PyObject *set_access_time(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    int now;
    if (!PyArg_ParseTuple(arguments, "yp", &path, &now)) return NULL;
    struct timespec times[2] = {{.tv_nsec = now ? UTIME_NOW : 0}, {.tv_nsec = UTIME_OMIT}};
    if (utimensat(AT_FDCWD, path, times, 0)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *inotify_open(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
#ifdef __linux__
    return number_or_error(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
#else
    errno = ENOSYS;
    return number_or_error(-1);
#endif
}

static PyObject *inotify_watch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    const char *path;
    unsigned events;
    if (!PyArg_ParseTuple(arguments, "iyI", &descriptor, &path, &events)) return NULL;
#ifdef __linux__
    return PyLong_FromLong(inotify_add_watch(descriptor, path, events));
#else
    return PyLong_FromLong(-1);
#endif
}

static PyObject *unread_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor, size = 0;
    if (!PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
    return number_or_error(ioctl(descriptor, FIONREAD, &size) ? -1 : size);
}

static PyObject *is_on_fuse(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    bool on_fuse = false;
    if (!PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
#ifdef __linux__
    struct statfs status;
    Py_BEGIN_ALLOW_THREADS
    on_fuse = !fstatfs(descriptor, &status) && status.f_type == FUSE_MAGIC;
    Py_END_ALLOW_THREADS
#endif
    return PyBool_FromLong(on_fuse);
}

static PyObject *tune_malloc(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int mmap_threshold, trim_threshold, arenas;
    if (!PyArg_ParseTuple(arguments, "iii", &mmap_threshold, &trim_threshold, &arenas)) return NULL;
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, mmap_threshold);
    mallopt(M_TRIM_THRESHOLD, trim_threshold);
    mallopt(M_ARENA_MAX, arenas);
#endif
    Py_RETURN_NONE;
}

PyMethodDef system_functions[] = {
    {"set_access_time", set_access_time, METH_VARARGS, NULL},
    {"inotify_open", inotify_open, METH_NOARGS, NULL},
    {"inotify_watch", inotify_watch, METH_VARARGS, NULL},
    {"unread_bytes", unread_bytes, METH_VARARGS, NULL},
    {"is_on_fuse", is_on_fuse, METH_VARARGS, NULL},
    {"tune_malloc", tune_malloc, METH_VARARGS, NULL},
    {0},
};
