/* Receives a message straight into new `bytes` objects, and hashes it as it arrives.
 *
 * All the objects are made first, so the GIL is given up once, whatever the message's size.
 */

#include "loops.h"

#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

/* What is received at once, and then hashed while it is in the CPU's cache. */
#define PORTION_BYTES (256 << 10)
#define PORTION_PIECES 1024 /* IOV_MAX */
/* While more than this is due, the kernel wakes this thread only once that much has arrived. */
#define WAKE_BYTES (512 << 10)

typedef struct {
    int socket, wake_bytes;
    struct iovec *next, *end; /* what is left to fill; a piece that is partly filled shrinks */
    size_t left;
    double deadline;
    Hash hash;
} Receiving;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void wake_at(Receiving *receiving, int size) {
#ifdef __linux__ /* elsewhere the socket's buffer does not grow to hold that much */
    if (size != receiving->wake_bytes)
        setsockopt(receiving->socket, SOL_SOCKET, SO_RCVLOWAT, &size, sizeof size);
#endif
    receiving->wake_bytes = size;
}

static ssize_t receive_portion(Receiving *receiving) {
    struct iovec *last = receiving->next;
    size_t room = PORTION_BYTES;
    while (last->iov_len < room && last + 1 < receiving->end &&
           last + 1 - receiving->next < PORTION_PIECES)
        room -= last++->iov_len;
    size_t whole = last->iov_len;
    last->iov_len = smaller(whole, room);
    struct msghdr message = {.msg_iov = receiving->next};
    message.msg_iovlen = (unsigned short)(last + 1 - receiving->next);
    ssize_t size = recvmsg(receiving->socket, &message, 0);
    last->iov_len = whole;
    return size;
}

/* Returns 0 once all is filled, or else an error number. */
static int fill(Receiving *receiving) {
    while (receiving->left) {
        if (now() > receiving->deadline) return EAGAIN;
        /* The kernel does not count what a call has already taken, so that must be due as well. */
        wake_at(receiving, receiving->left >= WAKE_BYTES + PORTION_BYTES ? WAKE_BYTES : 1);
        ssize_t result = receive_portion(receiving);
        if (result <= 0) return result ? errno : ECONNRESET;
        receiving->left -= (size_t)result;
        for (size_t size = (size_t)result; size;) {
            struct iovec *piece = receiving->next;
            size_t some = smaller(size, piece->iov_len);
            hash_add(&receiving->hash, piece->iov_base, some);
            *piece = (struct iovec){(char *)piece->iov_base + some, piece->iov_len - some};
            receiving->next += !piece->iov_len;
            size -= some;
        }
    }
    return 0;
}

/* Makes the objects, and notes those that are not empty as the pieces to fill. */
static PyObject *make_pieces(const Ints *sizes, Receiving *receiving) {
    PyObject *list = PyList_New(sizes->count);
    for (Py_ssize_t at = 0; list && at < sizes->count; at++) {
        int64_t size = int_at(sizes, at);
        PyObject *piece = size < 0 ? PyErr_Format(PyExc_ValueError, "A size is negative.")
                                   : PyBytes_FromStringAndSize(NULL, size);
        if (!piece || PyList_SetItem(list, at, piece)) {
            Py_CLEAR(list);
        } else if (size) {
            *receiving->end++ = (struct iovec){PyBytes_AsString(piece), (size_t)size};
            receiving->left += (size_t)size;
        }
    }
    return list;
}

/* Fills the pieces, and runs Python's signal handlers when a signal interrupts that. */
static bool fill_or_raise(Receiving *receiving) {
    int error;
    do {
        Py_BEGIN_ALLOW_THREADS
        error = fill(receiving);
        wake_at(receiving, 1);
        Py_END_ALLOW_THREADS
    } while (error == EINTR && !PyErr_CheckSignals());
    if (error && error != EINTR) {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    return !error;
}

static PyObject *receive(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Receiving receiving = {.wake_bytes = 1};
    Ints sizes;
    Py_buffer head;
    Py_ssize_t unhashed;
    unsigned long long seed;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "iO&y*nKd", &receiving.socket, to_ints, &sizes, &head,
                          &unhashed, &seed, &seconds))
        return NULL;
    receiving.deadline = now() + seconds;
    struct iovec *pieces = PyMem_New(struct iovec, (size_t)sizes.count);
    receiving.next = receiving.end = pieces;
    PyObject *list = pieces ? make_pieces(&sizes, &receiving) : PyErr_NoMemory(), *result = NULL;
    if (list && (unhashed < 0 || (size_t)unhashed > receiving.left)) {
        PyErr_Format(PyExc_ValueError, "The pieces have no last %zd bytes.", unhashed);
    } else if (list && hash_start(&receiving.hash, seed,
                                  (size_t)head.len + receiving.left - (size_t)unhashed)) {
        hash_add(&receiving.hash, head.buf, (size_t)head.len);
        if (fill_or_raise(&receiving))
            result = Py_BuildValue("OK", list, (unsigned long long)hash_end(&receiving.hash));
    }
    Py_XDECREF(list);
    PyMem_Free(pieces);
    PyBuffer_Release(&head);
    PyBuffer_Release(&sizes.view);
    return result;
}

PyMethodDef receive_functions[] = {{"receive", receive, METH_VARARGS, NULL}, {0}};
