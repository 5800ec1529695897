#define _GNU_SOURCE
#include "driving.h"

#include <sched.h>

#include "walk.h"

enum { EAGER_PASSES = 2 * WINDOW, PASSES_PER_CLOCK = 16 };
enum { OFFER_EVERY_NS = 200000, CORE_TAKEN_NS = 100000 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool pass(Endpoint *self, bool overdue) {
    if (self->closed)
        return false;
    bool moved = advance_all(self);
    if (!moved) /* what can be used where it lies is not worth a copy */
        evict_for_the_starved(self, overdue);
    return moved;
}

/* Spinning on the core that a peer needs would only delay it. */
static bool shares_a_core(const Endpoint *self) {
    int32_t cpu = sched_getcpu() + 1;
    _Atomic int32_t *own = &presence_of(self, self->rank)->cpu;
    if (atomic_load_explicit(own, memory_order_relaxed) != cpu)
        atomic_store_explicit(own, cpu, memory_order_relaxed);
    for (int peer = 0; peer < self->geometry.ranks; peer++)
        if (peer != self->rank && atomic_load_explicit(&presence_of(self, peer)->cpu, memory_order_relaxed) == cpu)
            return true;
    return false;
}

/* Waking a sleeper takes as long as dozens of small calls, so a wait begins awake. Now and then it offers its core to
 * other threads, and it ends when one of them takes the offer. Gives the time. */
static int64_t spin(_Atomic uint32_t *bell, uint32_t seen, int64_t start, int64_t stop) {
    int64_t now = start, offered = start;
    for (int64_t before = now; now < stop && now - before < CORE_TAKEN_NS && atomic_load(bell) == seen;) {
        if (now - offered < OFFER_EVERY_NS) {
            relax();
        } else {
            sched_yield();
            offered = now;
        }
        before = now;
        now = now_ns();
    }
    return now;
}

/* False if the deadline passed or a signal came. */
static bool await_bell(Endpoint *self, uint32_t seen, int64_t deadline) {
    Presence *presence = presence_of(self, self->rank);
    int64_t start = now_ns(), now = start;
    if (self->spin_ns && !shares_a_core(self))
        now = spin(&presence->bell, seen, start, smaller(start + self->spin_ns, deadline));
    bool calm = true;
    if (now < deadline && atomic_load(&presence->bell) == seen) {
        atomic_fetch_add(&presence->sleepers, 1);
        calm = sleep_on(&presence->bell, seen, deadline - now);
        atomic_fetch_sub(&presence->sleepers, 1);
        now = now_ns();
    }
    atomic_fetch_add_explicit(&self->waited_ns, now - start, memory_order_relaxed);
    return calm && now < deadline;
}

static void set_unattended(const Endpoint *self, uint32_t value) {
    _Atomic uint32_t *unattended = &presence_of(self, self->rank)->unattended;
    if (atomic_load_explicit(unattended, memory_order_relaxed) != value)
        atomic_store(unattended, value);
}

/* A caller leaves. Whatever can still move, or has been rung for since `seen`, passes to another thread. */
static void hand_over(Endpoint *self, bool moved, uint32_t seen) {
    bool alone = atomic_fetch_sub(&self->callers, 1) == 1;
    if (!self->first)
        return;
    if (alone)
        set_unattended(self, 1);
    if (moved || atomic_load(&presence_of(self, self->rank)->bell) != seen)
        ring(self, self->rank);
}

Status drive(Endpoint *self, Operation *op, Effort effort) {
    _Atomic uint32_t *bell = &presence_of(self, self->rank)->bell;
    int64_t deadline = now_ns() + effort.ns;
    atomic_fetch_add(&self->callers, 1); /* before locking, so that the courier steps aside */
    pthread_mutex_lock(&self->lock);
    set_unattended(self, 0);
    if (effort.post)
        operation_post(self, op);

    bool moved, in_time = true;
    uint32_t seen;
    for (int passes = 1;; passes++) {
        seen = atomic_load(bell);
        moved = pass(self, effort.overdue);
        if (op->status != UNDER_WAY || !in_time || (!effort.ns && (!moved || passes == EAGER_PASSES)))
            break;
        if (moved && passes % PASSES_PER_CLOCK)
            continue;
        op->awaited++;
        pthread_mutex_unlock(&self->lock);
        in_time = moved ? now_ns() < deadline : await_bell(self, seen, deadline);
        pthread_mutex_lock(&self->lock);
        op->awaited--;
    }
    if (moved && self->first) { /* often the others are stuck, and nobody need be woken */
        seen = atomic_load(bell);
        moved = pass(self, effort.overdue);
    }
    hand_over(self, moved, seen);
    Status status = op->status;
    pthread_mutex_unlock(&self->lock);
    return status;
}

void serve(Endpoint *self, int64_t ns) {
    Presence *presence = presence_of(self, self->rank);
    int64_t deadline = now_ns() + ns;
    for (;;) {
        uint32_t seen = atomic_load(&presence->courier_bell);
        int64_t left = deadline - now_ns();
        pthread_mutex_lock(&self->lock);
        bool moved = pass(self, left <= 0 && self->first);
        bool attended = atomic_load(&self->callers) > 0, report = self->news || self->closed;
        self->news = false;
        if (!self->first)
            set_unattended(self, 0);
        pthread_mutex_unlock(&self->lock);
        if (moved && attended)
            ring(self, self->rank); /* the caller may be asleep, and more can move */
        if (report || left <= 0)
            return;
        if (!moved || attended) {
            atomic_store(&presence->courier_asleep, 1);
            sleep_on(&presence->courier_bell, seen, left);
            atomic_store(&presence->courier_asleep, 0);
        }
    }
}

void close_endpoint(Endpoint *self) {
    pthread_mutex_lock(&self->lock);
    self->closed = true;
    while (self->first)
        operation_cancel(self, self->first);
    pthread_mutex_unlock(&self->lock);
    atomic_store(&presence_of(self, self->rank)->gone, 1);
    ring_courier(self, self->rank);
}
