#include "copying.h"

#include <string.h>

#include "endpoint.h"

#if defined(__x86_64__)
#include <emmintrin.h>

enum {
    FAR_NS = 60, /* a line takes about 25 ns within a cluster, and 100 or more between two */
    MOST_SCORE = 4,
    READ_AHEAD = 1024, /* the processor's own prefetching stops at the end of each page */
};

void copy_bytes(char *target, const char *source, size_t nbytes, bool past_caches) {
    bool apart = (uintptr_t)target - (uintptr_t)source >= nbytes && (uintptr_t)source - (uintptr_t)target >= nbytes;
    if (!past_caches || nbytes < PAGE || !apart) {
        memmove(target, source, nbytes);
        return;
    }
    size_t done = -(uintptr_t)target % CACHE_LINE;
    memcpy(target, source, done);
    for (; done + CACHE_LINE <= nbytes; done += CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)source + done + READ_AHEAD));
        for (size_t i = 0; i < CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(target + done + i), _mm_loadu_si128((const __m128i *)(source + done + i)));
    }
    _mm_sfence(); /* a release does not order these stores */
    memcpy(target + done, source + done, nbytes - done);
}

void sense_distance(int *score, const void *fresh_line) {
    if (!__builtin_cpu_is("amd"))
        return;
    int64_t before = now_ns(), start = now_ns();
    _mm_lfence();
    (void)*(const volatile char *)fresh_line;
    _mm_lfence();
    int64_t latency = (now_ns() - start) - (start - before);
    int vote = latency > FAR_NS ? 1 : -1;
    if (*score * vote < MOST_SCORE)
        *score += vote;
}

#else

void copy_bytes(char *target, const char *source, size_t nbytes, bool past_caches) { memmove(target, source, nbytes); }

void sense_distance(int *score, const void *fresh_line) {}

#endif
