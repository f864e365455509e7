/* The rounds of the shuffle that shardwire/order/feistel.py describes.
 *
 * Checkpoints rely on every constant and step here. docs/specification.md defines them.
 */

#include "loops.h"

/* Cells that go through the rounds side by side, in vector instructions. */
#define GROUP 32
/* Fewer positions take less time than getting the GIL back can. */
#define MANY_POSITIONS 65536

typedef struct {
    uint64_t length, key;
    uint32_t rows;
    int column_bits, double_rounds;
} Grid;

/* Output number `epoch` of SplitMix64. */
static uint64_t key_of(const Grid *grid, uint64_t epoch) {
    uint64_t key = grid->key + epoch * 0x9E3779B97F4A7C15;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    key = (key ^ key >> 27) * 0x94D049BB133111EB;
    return key ^ key >> 31;
}

/* MurmurHash3's finaliser. */
static inline uint32_t mixed(uint32_t word) {
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    return word ^ word >> 16;
}

static inline __attribute__((always_inline)) void scramble(const Grid *grid, uint64_t *cells,
                                                           const uint64_t *keys, size_t count) {
    uint32_t last_column = (uint32_t)(((uint64_t)1 << grid->column_bits) - 1);
    uint32_t rows = grid->rows, inverse = UINT32_MAX / rows;
    uint32_t row[GROUP], column[GROUP], key[GROUP], step[GROUP];
    for (size_t at = 0; at < count; at++) {
        row[at] = (uint32_t)(cells[at] >> grid->column_bits);
        column[at] = (uint32_t)cells[at] & last_column;
        key[at] = (uint32_t)keys[at];
        step[at] = (uint32_t)(keys[at] >> 32);
    }
    for (int round = 0; round < grid->double_rounds; round++) {
        for (size_t at = 0; at < count; at++) {
            uint32_t sum = row[at] + (mixed(column[at] ^ key[at]) >> 1);
            /* `sum % rows`, which vectors lack. This quotient is at most one too small. */
            sum -= (uint32_t)((uint64_t)sum * inverse >> 32) * rows;
            row[at] = sum >= rows ? sum - rows : sum;
            column[at] = (column[at] + mixed(row[at] ^ (key[at] + step[at]))) & last_column;
            key[at] += 2 * step[at];
        }
    }
    for (size_t at = 0; at < count; at++)
        cells[at] = (uint64_t)row[at] << grid->column_bits | column[at];
}

AVX2 static void scramble_by_avx2(const Grid *grid, uint64_t *cells, const uint64_t *keys) {
    scramble(grid, cells, keys, GROUP);
}

/* Returns false at a position that is out of range, from which the walk might never end. */
static bool walk(const Grid *grid, const Ints *positions, const Ints *epochs, char *out) {
    uint64_t cells[GROUP] = {0}, keys[GROUP] = {0};
    for (Py_ssize_t first = 0; first < positions->count; first += GROUP) {
        size_t count = smaller(GROUP, (size_t)(positions->count - first));
        for (size_t at = 0; at < count; at++) {
            cells[at] = (uint64_t)int_at(positions, first + (Py_ssize_t)at);
            if (cells[at] >= grid->length) return false;
            if (epochs->count > 1)
                keys[at] = key_of(grid, (uint64_t)int_at(epochs, first + (Py_ssize_t)at));
            else if (!first)
                keys[at] = key_of(grid, (uint64_t)int_at(epochs, 0));
        }
        if (use_avx2)
            scramble_by_avx2(grid, cells, keys);
        else
            scramble(grid, cells, keys, GROUP);
        for (size_t at = 0; at < count; at++)
            while (cells[at] >= grid->length) scramble(grid, &cells[at], &keys[at], 1);
        memcpy(out + first * 8, cells, count * 8);
    }
    return true;
}

static bool has_rows(Grid *grid) {
    if (grid->column_bits < 0 || grid->column_bits > 32 || grid->double_rounds < 0) return false;
    uint64_t rows = grid->length ? ((grid->length - 1) >> grid->column_bits) + 1 : 0;
    grid->rows = (uint32_t)rows;
    return rows <= 1u << 31; /* so that a row and its shift add up within 32 bits */
}

static PyObject *permute(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Ints positions, epochs;
    Py_buffer out;
    long long length;
    unsigned long long key;
    Grid grid;
    if (!PyArg_ParseTuple(arguments, "O&O&w*LKii", to_ints, &positions, to_ints, &epochs, &out,
                          &length, &key, &grid.column_bits, &grid.double_rounds))
        return NULL;
    grid.length = (uint64_t)length;
    grid.key = key;
    PyObject *result = NULL;
    if (length < 0 || !has_rows(&grid) || out.len != positions.view.len ||
        (epochs.count != 1 && epochs.count != positions.count)) {
        PyErr_SetString(PyExc_ValueError, "The grid or the arrays have a wrong size.");
    } else {
        PyThreadState *state = positions.count < MANY_POSITIONS ? NULL : PyEval_SaveThread();
        bool within = walk(&grid, &positions, &epochs, out.buf);
        if (state) PyEval_RestoreThread(state);
        result = PyBool_FromLong(within);
    }
    PyBuffer_Release(&positions.view);
    PyBuffer_Release(&epochs.view);
    PyBuffer_Release(&out);
    return result;
}

PyMethodDef permute_functions[] = {{"permute", permute, METH_VARARGS, NULL}, {0}};
