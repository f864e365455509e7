/* Copies ranges that lie all over memory.
 *
 * Nearly every range misses the CPU's cache, so later ones are prefetched, and the misses overlap.
 */

#include "loops.h"

#define RANGES_AHEAD 12
/* Of a range. The processor then notices by itself that it is read in order. */
#define PREFETCHED_BYTES 512
#define PAGE_BYTES 4096 /* the smallest that there is */

static inline void prefetch(const Range *range) {
    if (!range->data || !range->size) return;
    size_t size = smaller(range->size, PREFETCHED_BYTES);
    for (size_t at = 0; at < size; at += CACHE_LINE_BYTES) __builtin_prefetch(range->data + at);
    __builtin_prefetch(range->data + size - 1);
}

size_t ranges_copy(Ranges *ranges, char *out, size_t room) {
    Range *range = ranges->next, *end = ranges->end;
    size_t filled = 0;
    for (; range < end; range++) {
        if (end - range > RANGES_AHEAD) prefetch(range + RANGES_AHEAD);
        size_t size = smaller(range->size, room - filled);
        if (range->data && size) memcpy(out + filled, range->data, size);
        filled += size;
        if (size < range->size) {
            *range = (Range){range->data ? range->data + size : NULL, range->size - size};
            break;
        }
    }
    ranges->next = range;
    return filled;
}

void ranges_touch(const Ranges *ranges) {
    for (const Range *range = ranges->next; range < ranges->end; range++) {
        const volatile char *data = range->data;
        for (size_t at = 0; data && at < range->size;) {
            (void)data[at];
            at += PAGE_BYTES - (uintptr_t)(data + at) % PAGE_BYTES;
        }
    }
}
