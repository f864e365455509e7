/* Copies ranges that lie all over memory.
 *
 * Nearly every range misses the CPU's cache, so later ones are prefetched, and the misses overlap.
 */

#include "loops.h"

/* Only a range's first line is prefetched, which also finds its page. More gains nothing. */
#define RANGES_AHEAD 24
#define PAIR_BYTES 16   /* of offsets, which are copied without a call */
#define PAGE_BYTES 4096 /* the smallest that there is */

size_t ranges_copy(Ranges *ranges, char *out, size_t room) {
    Range *range = ranges->next, *end = ranges->end;
    size_t filled = 0;
    for (; range < end; range++) {
        if (end - range > RANGES_AHEAD) __builtin_prefetch(range[RANGES_AHEAD].data);
        size_t size = smaller(range->size, room - filled);
        if (range->data && size == PAIR_BYTES)
            memcpy(out + filled, range->data, PAIR_BYTES);
        else if (range->data && size)
            memcpy(out + filled, range->data, size);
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
        if (ranges->end - range > RANGES_AHEAD) __builtin_prefetch(range[RANGES_AHEAD].data);
        const volatile char *data = range->data;
        for (size_t at = 0; data && at < range->size;) {
            (void)data[at];
            at += PAGE_BYTES - (uintptr_t)(data + at) % PAGE_BYTES;
        }
    }
}
