/* Sends ranges through a small buffer, so that they are read from memory only once.
 *
 * The copy brings them into the CPU's cache, where the hash and then the kernel find them.
 */

#include "loops.h"

#include <sys/socket.h>

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* Python ignores SIGPIPE anyway */
#endif

/* Fits the L2 cache together with the kernel's copy of it. */
#define BUFFER_BYTES (256 << 10)

typedef struct {
    int socket, error;
    Ranges *ranges;
    const Py_buffer *head, *tail;
    char *buffer;
    Hash hash;
} Sending;

static void put(Sending *sending, const char *data, size_t size) {
    hash_add(&sending->hash, data, size);
    while (size && !sending->error) {
        ssize_t sent = send(sending->socket, data, size, MSG_NOSIGNAL);
        if (sent >= 0) {
            data += sent;
            size -= (size_t)sent;
        } else if (errno != EINTR) {
            sending->error = errno;
        }
    }
}

static void put_all(void *argument) {
    Sending *sending = argument;
    Ranges *ranges = sending->ranges;
    put(sending, sending->head->buf, (size_t)sending->head->len);
    while (ranges->next < ranges->end && !sending->error)
        put(sending, sending->buffer, ranges_copy(ranges, sending->buffer, BUFFER_BYTES));
    put(sending, sending->tail->buf, (size_t)sending->tail->len);
}

PyObject *send_ranges(int socket, Ranges *ranges, const Py_buffer *head, const Py_buffer *tail,
                      uint64_t seed) {
    Sending sending = {.socket = socket, .ranges = ranges, .head = head, .tail = tail};
    if (!hash_start(&sending.hash, seed, (size_t)head->len + ranges->size + (size_t)tail->len))
        return NULL;
    if (!(sending.buffer = aligned_alloc(CACHE_LINE_BYTES, BUFFER_BYTES))) return PyErr_NoMemory();
    bool read;
    Py_BEGIN_ALLOW_THREADS
    read = guard_run(put_all, &sending);
    Py_END_ALLOW_THREADS
    free(sending.buffer);
    if (sending.error) {
        errno = sending.error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return read ? PyLong_FromUnsignedLongLong(hash_end(&sending.hash)) : Py_NewRef(Py_None);
}
