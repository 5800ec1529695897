/* Sleeping and waking across processes. A sleeper announces itself and then lets the kernel compare the bell; a ringer
 * moves the bell and then looks for sleepers. Both use sequentially consistent atomics, so no wake-up is lost. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "endpoint.h"

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void wake_all(_Atomic uint32_t *bell) { syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

bool sleep_on(_Atomic uint32_t *bell, uint32_t seen, int64_t ns) {
    struct timespec span = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};
    return syscall(SYS_futex, bell, FUTEX_WAIT, seen, &span, NULL, 0) == 0 || errno != EINTR;
}

void ring_courier(const Endpoint *self, int rank) {
    Presence *presence = presence_of(self, rank);
    atomic_fetch_add(&presence->courier_bell, 1);
    if (atomic_exchange(&presence->courier_asleep, 0))
        wake_all(&presence->courier_bell);
}

void ring(const Endpoint *self, int rank) {
    Presence *presence = presence_of(self, rank);
    atomic_fetch_add(&presence->bell, 1);
    if (atomic_load(&presence->sleepers))
        wake_all(&presence->bell);
    if (atomic_load(&presence->unattended))
        ring_courier(self, rank);
}
