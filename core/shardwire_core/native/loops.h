/* What the files of the extension share. _loops.pyi describes each function that Python sees.
 *
 * Every argument is checked with the GIL held, and turned into pointers that only this call can
 * reach. The loop then runs without the GIL, so no other thread can invalidate what was checked.
 */
#ifndef SHARDWIRE_LOOPS_H
#define SHARDWIRE_LOOPS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "shardwire needs a little-endian 64-bit processor."
#endif

#define CACHE_LINE_BYTES 64

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* ints.c: a one-dimensional array of 64-bit integers, with any stride. */

typedef struct {
    Py_buffer view;
    Py_ssize_t count, stride;
} Ints;

/* A converter for "O&". After a successful parse, the caller releases `view`. */
int to_ints(PyObject *object, void *ints);

static inline int64_t int_at(const Ints *ints, Py_ssize_t at) {
    int64_t value;
    memcpy(&value, (const char *)ints->view.buf + at * ints->stride, sizeof value);
    return value;
}

/* processor.c */

extern bool use_avx2;
bool has_avx2(void);
#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
#else
#define AVX2
#endif

/* guard.c */

/* Makes sure that our handler is the first to get SIGBUS, or returns false. Needs the GIL. */
bool guard_arm(void);
/* Calls `work`, and returns false if a bus error ended it. `work` must hold no lock or memory. */
bool guard_run(void (*work)(void *), void *argument);

/* hash.c: XXH3-64 of a message whose size is known, and which comes in pieces. */

#define HASH_STRIPE_BYTES 64
#define HASH_SECRET_BYTES 192
/* XXH3 has other rules for shorter messages, which are left to the xxhash package. */
#define HASH_LEAST_BYTES 241

typedef struct {
    uint64_t lanes[8];
    char secret[HASH_SECRET_BYTES], partial[HASH_STRIPE_BYTES], last[HASH_STRIPE_BYTES];
    size_t size, added, stripes;
} Hash;

/* Raises ValueError and returns false if `size` is too small. Needs the GIL. */
bool hash_start(Hash *hash, uint64_t seed, size_t size);
/* Bytes beyond the message's size are ignored. */
void hash_add(Hash *hash, const char *data, size_t size);
uint64_t hash_end(Hash *hash);

/* gather.c: ranges of mapped memory. Run these under `guard_run`. */

typedef struct {
    const char *data; /* NULL for a range that is skipped */
    size_t size;
} Range;

typedef struct {
    Range *next, *end; /* what is left to copy; a range that is partly copied shrinks */
    size_t size;       /* of all of them, at first */
} Ranges;

/* Copies leading bytes of the ranges until `out` is full or none are left. Returns how many. */
size_t ranges_copy(Ranges *ranges, char *out, size_t room);
void ranges_touch(const Ranges *ranges);

/* send.c */

PyObject *send_ranges(int socket, Ranges *ranges, const Py_buffer *head, const Py_buffer *tail,
                      uint64_t seed);

/* What module.c puts in the module. */

extern PyType_Spec mappings_spec, blank_spec;
extern PyMethodDef mappings_functions[], permute_functions[], processor_functions[],
    receive_functions[], records_functions[], status_functions[], system_functions[],
    workers_functions[];

#endif
