/* Computes XXH3-64 of a long message, piece by piece, while each piece is in the CPU's cache.
 *
 * The message is read in stripes of 64 bytes, each mixed into eight lanes with another part of a
 * secret. The lanes are scrambled after every 16 stripes. The last 64 bytes are a stripe of their
 * own, which may overlap the one before.
 */

#include "loops.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define STRIPE HASH_STRIPE_BYTES
#define BLOCK_STRIPES 16
#define SCRAMBLE_KEY (HASH_SECRET_BYTES - STRIPE)
#define LAST_STRIPE_KEY (SCRAMBLE_KEY - 7)
#define MERGE_KEY 11
#define PRIME_32 0x9E3779B1u
#define PRIME_64 0x9E3779B185EBCA87u

static const uint64_t FIRST_LANES[8] = {
    0xC2B2AE3D,         PRIME_64,   0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME_32};
static const uint64_t SECRET[HASH_SECRET_BYTES / 8] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF};

static inline uint64_t word(const char *data) {
    uint64_t value;
    memcpy(&value, data, sizeof value);
    return value;
}

static inline void mix_stripe(uint64_t *restrict lanes, const char *data, const char *key) {
    for (int lane = 0; lane < 8; lane++) {
        uint64_t keyed = word(data + 8 * lane) ^ word(key + 8 * lane);
        lanes[lane] += word(data + 8 * (lane ^ 1)) + (keyed & UINT32_MAX) * (keyed >> 32);
    }
}

static void add_stripes_portably(Hash *hash, const char *data, size_t count) {
    for (; count; count--, data += STRIPE) {
        mix_stripe(hash->lanes, data, hash->secret + 8 * (hash->stripes % BLOCK_STRIPES));
        if (++hash->stripes % BLOCK_STRIPES) continue;
        for (int lane = 0; lane < 8; lane++) {
            uint64_t value = hash->lanes[lane], key = word(hash->secret + SCRAMBLE_KEY + 8 * lane);
            hash->lanes[lane] = (value ^ value >> 47 ^ key) * PRIME_32;
        }
    }
}

#ifdef __x86_64__
AVX2 static inline __m256i load(const void *data) { return _mm256_loadu_si256(data); }

AVX2 static inline __m256i mixed(__m256i lanes, const char *data, const char *key) {
    __m256i words = load(data), keyed = words ^ load(key);
    __m256i products = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
    __m256i neighbours = _mm256_shuffle_epi32(words, _MM_SHUFFLE(1, 0, 3, 2));
    return _mm256_add_epi64(lanes, _mm256_add_epi64(products, neighbours));
}

AVX2 static inline __m256i scrambled(__m256i lanes, const char *key) {
    __m256i keyed = lanes ^ _mm256_srli_epi64(lanes, 47) ^ load(key);
    __m256i prime = _mm256_set1_epi64x(PRIME_32);
    __m256i high = _mm256_mul_epu32(_mm256_srli_epi64(keyed, 32), prime);
    return _mm256_add_epi64(_mm256_mul_epu32(keyed, prime), _mm256_slli_epi64(high, 32));
}

AVX2 static void add_stripes_by_avx2(Hash *hash, const char *data, size_t count) {
    __m256i low = load(hash->lanes), high = load(hash->lanes + 4);
    while (count) {
        size_t first = hash->stripes % BLOCK_STRIPES, some = smaller(count, BLOCK_STRIPES - first);
        const char *key = hash->secret + 8 * first;
        for (size_t at = 0; at < some; at++, data += STRIPE, key += 8) {
            low = mixed(low, data, key);
            high = mixed(high, data + 32, key + 32);
        }
        if (first + some == BLOCK_STRIPES) {
            low = scrambled(low, hash->secret + SCRAMBLE_KEY);
            high = scrambled(high, hash->secret + SCRAMBLE_KEY + 32);
        }
        hash->stripes += some;
        count -= some;
    }
    _mm256_storeu_si256((void *)hash->lanes, low);
    _mm256_storeu_si256((void *)(hash->lanes + 4), high);
}
#else
#define add_stripes_by_avx2 add_stripes_portably
#endif

static void add_stripes(Hash *hash, const char *data, size_t count) {
    if (use_avx2)
        add_stripes_by_avx2(hash, data, count);
    else
        add_stripes_portably(hash, data, count);
}

bool hash_start(Hash *hash, uint64_t seed, size_t size) {
    if (size < HASH_LEAST_BYTES) {
        PyErr_Format(PyExc_ValueError, "The message is %zu bytes, but the least is %d.", size,
                     HASH_LEAST_BYTES);
        return false;
    }
    *hash = (Hash){.size = size};
    memcpy(hash->lanes, FIRST_LANES, sizeof FIRST_LANES);
    for (int at = 0; at < HASH_SECRET_BYTES / 8; at++) {
        uint64_t key = at % 2 ? SECRET[at] - seed : SECRET[at] + seed;
        memcpy(hash->secret + 8 * at, &key, sizeof key);
    }
    return true;
}

void hash_add(Hash *hash, const char *data, size_t size) {
    size_t start = hash->added, end = start + smaller(size, hash->size - start);
    size_t last_start = hash->size - STRIPE, stripes_end = (hash->size - 1) / STRIPE * STRIPE;
    if (start == end) return;
    hash->added = end;
    if (end > last_start) {
        size_t from = start > last_start ? start : last_start;
        memcpy(hash->last + (from - last_start), data + (from - start), end - from);
    }
    if (start >= stripes_end) return;
    size = smaller(end, stripes_end) - start;
    size_t waiting = start % STRIPE;
    if (waiting) {
        size_t some = smaller(size, STRIPE - waiting);
        memcpy(hash->partial + waiting, data, some);
        if (waiting + some < STRIPE) return;
        add_stripes(hash, hash->partial, 1);
        data += some;
        size -= some;
    }
    add_stripes(hash, data, size / STRIPE);
    memcpy(hash->partial, data + size / STRIPE * STRIPE, size % STRIPE);
}

uint64_t hash_end(Hash *hash) {
    mix_stripe(hash->lanes, hash->last, hash->secret + LAST_STRIPE_KEY);
    uint64_t result = hash->size * PRIME_64;
    for (int lane = 0; lane < 8; lane += 2) {
        const char *key = hash->secret + MERGE_KEY + 8 * lane;
        __uint128_t product = hash->lanes[lane] ^ word(key);
        product *= hash->lanes[lane + 1] ^ word(key + 8);
        result += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    result = (result ^ result >> 37) * 0x165667919E3779F9;
    return result ^ result >> 32;
}
