/* The type Mappings: files in memory, in numbered places.
 *
 * Python names a range by its place and offset, and never sees an address. A place keeps its
 * address and size until the object is freed, so a range that was checked stays readable.
 */

#include "loops.h"

#include <sys/mman.h>

#ifndef MAP_POPULATE
#define MAP_POPULATE 0
#endif

#define SKIPPED (-1)

typedef struct {
    PyObject_HEAD
    Range *places;
    Py_ssize_t count;
    pid_t only_in; /* once a mapping is kept from forked children, the process that has it */
} Mappings;

static Py_ssize_t in_use;

/* In a forked child, forgets what it has not inherited: others will take those addresses. */
static void notice_fork(Mappings *self) {
    if (!self->only_in || self->only_in == getpid()) return;
    for (Py_ssize_t at = 0; at < self->count; at++) {
        in_use -= self->places[at].data != NULL;
        self->places[at] = (Range){0};
    }
    self->only_in = 0;
}

static inline Range *place_at(Mappings *self, int64_t place) {
    if (place >= 0 && place < self->count) return &self->places[place];
    PyErr_Format(PyExc_ValueError, "There is no place %lld among %zd.", (long long)place,
                 self->count);
    return NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "n", &count)) return NULL;
    if (count < 0) return PyErr_Format(PyExc_ValueError, "There cannot be %zd places.", count);
    Mappings *self = (Mappings *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->places = PyMem_Calloc((size_t)count, sizeof(Range)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->count = count;
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Mappings *self = (Mappings *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    notice_fork(self);
    for (Py_ssize_t at = 0; at < self->count; at++) {
        if (!self->places[at].data) continue;
        munmap((void *)self->places[at].data, self->places[at].size);
        in_use--;
    }
    PyMem_Free(self->places);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *map(PyObject *object, PyObject *arguments) {
    Mappings *self = (Mappings *)object;
    Py_ssize_t number, size;
    int descriptor, cached;
    if (!PyArg_ParseTuple(arguments, "ninp", &number, &descriptor, &size, &cached)) return NULL;
    notice_fork(self);
    Range *place = place_at(self, number);
    if (!place) return NULL;
    if (size <= 0 || (place->data && place->size != (size_t)size))
        return PyErr_Format(PyExc_ValueError, "Place %zd cannot hold %zd bytes.", number, size);
    void *wanted = (void *)place->data, *data;
    int flags = MAP_SHARED | (wanted ? MAP_FIXED : 0) | (cached ? MAP_POPULATE : 0);
    Py_BEGIN_ALLOW_THREADS
    data = mmap(wanted, (size_t)size, PROT_READ, flags, descriptor, 0);
    Py_END_ALLOW_THREADS
    if (data == MAP_FAILED) Py_RETURN_FALSE;
    if (place->data && place->data != data) { /* another thread came first */
        munmap(data, (size_t)size);
        Py_RETURN_FALSE;
    }
#ifdef MADV_DONTFORK
    if (cached && !madvise(data, (size_t)size, MADV_DONTFORK)) self->only_in = getpid();
#endif
    in_use += !wanted;
    *place = (Range){data, (size_t)size};
    Py_RETURN_TRUE;
}

static PyObject *clear(PyObject *object, PyObject *arguments) {
    Mappings *self = (Mappings *)object;
    Py_ssize_t number;
    if (!PyArg_ParseTuple(arguments, "n", &number)) return NULL;
    notice_fork(self);
    Range *place = place_at(self, number);
    if (!place) return NULL;
    Range old = *place;
    if (old.data) {
        Py_BEGIN_ALLOW_THREADS /* this may be what frees a deleted file's blocks */
        (void)mmap((void *)old.data, old.size, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

/* The ranges that a call names, and whatever else it was given. */
typedef struct {
    Ints places, starts, sizes;
    Py_buffer buffers[2];
    Range *memory;
    Ranges ranges;
} Call;

#define RANGES "O&O&O&"
#define RANGES_OF(call) to_ints, &(call).places, to_ints, &(call).starts, to_ints, &(call).sizes

/* Checks and finds the ranges. False with no exception means that they cannot be read safely. */
static bool resolve(PyObject *object, Call *call, bool may_skip) {
    Mappings *self = (Mappings *)object;
    Py_ssize_t count = call->sizes.count;
    if (call->places.count != count || call->starts.count != count) {
        PyErr_SetString(PyExc_ValueError, "There must be as many places and starts as sizes.");
        return false;
    }
    Range *ranges = call->memory = PyMem_New(Range, (size_t)count);
    if (!ranges) {
        PyErr_NoMemory();
        return false;
    }
    notice_fork(self);
    const Ints places = call->places, starts = call->starts, sizes = call->sizes; /* in registers */
    int64_t total = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        int64_t number = int_at(&places, at), start = int_at(&starts, at);
        int64_t size = int_at(&sizes, at);
        bool wrong = size < 0 || __builtin_add_overflow(total, size, &total);
        ranges[at] = (Range){NULL, (size_t)size};
        if (!wrong && !(may_skip && number == SKIPPED)) {
            const Range *place = place_at(self, number);
            if (!place || (size && !place->data)) return false;
            wrong = start < 0 || (size && (uint64_t)start + (uint64_t)size > place->size);
            if (size && !wrong) ranges[at].data = place->data + start;
        }
        if (wrong) {
            PyErr_Format(PyExc_ValueError, "Place %lld has no %lld bytes from byte %lld on.",
                         (long long)number, (long long)size, (long long)start);
            return false;
        }
    }
    call->ranges = (Ranges){ranges, ranges + count, (size_t)total};
    return guard_arm();
}

static void release(Call *call) {
    PyMem_Free(call->memory);
    Py_buffer *views[] = {&call->places.view, &call->starts.view, &call->sizes.view,
                          &call->buffers[0], &call->buffers[1]};
    for (size_t at = 0; at < sizeof views / sizeof *views; at++) PyBuffer_Release(views[at]);
}

/* Runs `work` if the call is `ready`, ends the call, and tells Python whether the work was done. */
static PyObject *run(Call *call, bool ready, void (*work)(void *)) {
    bool done = false;
    if (ready) {
        Py_BEGIN_ALLOW_THREADS
        done = guard_run(work, call);
        Py_END_ALLOW_THREADS
    }
    release(call);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

static void copy_all(void *argument) {
    Call *call = argument;
    ranges_copy(&call->ranges, call->buffers[0].buf, call->ranges.size);
}

static PyObject *gather(PyObject *self, PyObject *arguments) {
    Call call = {0};
    if (!PyArg_ParseTuple(arguments, RANGES "w*", RANGES_OF(call), &call.buffers[0])) return NULL;
    bool ready = resolve(self, &call, true);
    if (ready && call.ranges.size != (size_t)call.buffers[0].len) {
        PyErr_Format(PyExc_ValueError, "The ranges are %zu bytes, but their buffer is %zd.",
                     call.ranges.size, call.buffers[0].len);
        ready = false;
    }
    return run(&call, ready, copy_all);
}

static void touch_all(void *call) { ranges_touch(&((Call *)call)->ranges); }

static PyObject *touch(PyObject *self, PyObject *arguments) {
    Call call = {0};
    if (!PyArg_ParseTuple(arguments, RANGES, RANGES_OF(call))) return NULL;
    return run(&call, resolve(self, &call, false), touch_all);
}

static void announce_all(void *argument) {
    const Ranges *ranges = &((Call *)argument)->ranges;
    for (const Range *range = ranges->next; range < ranges->end; range++)
        if (range->data) madvise((void *)range->data, range->size, MADV_WILLNEED);
}

static PyObject *announce(PyObject *self, PyObject *arguments) {
    Call call = {0};
    if (!PyArg_ParseTuple(arguments, RANGES, RANGES_OF(call))) return NULL;
    return run(&call, resolve(self, &call, false), announce_all);
}

static PyObject *send_to(PyObject *self, PyObject *arguments) {
    Call call = {0};
    Py_buffer *head = &call.buffers[0], *tail = &call.buffers[1];
    int socket;
    unsigned long long seed;
    if (!PyArg_ParseTuple(arguments, RANGES "iy*y*K", RANGES_OF(call), &socket, head, tail, &seed))
        return NULL;
    PyObject *result = NULL;
    if (resolve(self, &call, false))
        result = send_ranges(socket, &call.ranges, head, tail, seed);
    else if (!PyErr_Occurred())
        result = Py_NewRef(Py_None);
    release(&call);
    return result;
}

static PyObject *mappings_in_use(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSsize_t(in_use);
}

static PyMethodDef methods[] = {
    {"map", map, METH_VARARGS, NULL},
    {"clear", clear, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"touch", touch, METH_VARARGS, NULL},
    {"announce", announce, METH_VARARGS, NULL},
    {"send", send_to, METH_VARARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec mappings_spec = {
    "shardwire_core.native._loops.Mappings", sizeof(Mappings), 0, Py_TPFLAGS_DEFAULT, slots};
PyMethodDef mappings_functions[] = {{"mappings_in_use", mappings_in_use, METH_NOARGS, NULL}, {0}};
