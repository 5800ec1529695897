#define _GNU_SOURCE
#include "direct.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

#include "copying.h"
#include "walk.h"

enum {
    LEAST_SPAN = 96 << 10, /* on average; below it a system call and a reply cost more than the second copy */
    MOST_SPANS = 512,
    FETCH_BYTES = 1 << 20,
};

void show_mark(Endpoint *self) {
    Presence *presence = presence_of(self, self->rank);
    presence->pid = getpid();
    presence->mark = self->mark = (uint64_t)now_ns() << 8 | (uint64_t)self->rank;
    presence->mark_address = (uintptr_t)&self->mark;
}

int probe_peers(Endpoint *self, bool lends_to_near) {
    self->lends_to_near = lends_to_near;
    int count = 0;
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        const Presence *presence = presence_of(self, peer);
        uint64_t mark = 0;
        struct iovec here = {&mark, sizeof mark}, there = {(void *)(uintptr_t)presence->mark_address, sizeof mark};
        if (peer == self->rank || process_vm_readv(presence->pid, &here, 1, &there, 1, 0) < 0 || mark != presence->mark)
            continue;
        atomic_fetch_or(&presence_of(self, self->rank)->can_read[peer / 64], UINT64_C(1) << (peer % 64));
        count++;
    }
    return count;
}

/* Whether to use single copy */

/* The kernel cannot write past the caches, so the longest streams are quicker through the slots. */
static bool has_lendable_size(const Layout *layout) {
    return layout->count > 0 && layout->count <= MOST_SPANS && layout->length >= layout->count * LEAST_SPAN &&
           layout->length < BEYOND_CACHES;
}

/* A reduction gains nothing, since it reads the slots where they lie. A message must not wait for its reader. */
bool is_worth_lending(const Operation *op) {
    bool any = false;
    for (int i = 0; i < op->phase->outflows; i++)
        any |= has_lendable_size(op->outflows[i].layout);
    return any && op->phase->op == COPY && (op->plan->flags & (COLLECTIVE | UNSIZED)) == COLLECTIVE;
}

static uintptr_t start_of(const Operation *op, const Span *span) {
    return (uintptr_t)op->tensors[span->tensor] + span->offset;
}

static bool meets(const Operation *op, const Layout *layout, const Span *other) {
    uintptr_t start = start_of(op, other);
    for (const Span *span = layout->spans; span < layout->spans + layout->count; span++)
        if (start_of(op, span) < start + other->nbytes && start < start_of(op, span) + span->nbytes)
            return true;
    return false;
}

static bool is_read(const Operation *op, const Span *span) {
    bool read = meets(op, op->own_source, span);
    for (int i = 0; i < op->phase->outflows; i++)
        read |= meets(op, op->outflows[i].layout, span);
    return read;
}

bool reads_nothing_it_writes(const Operation *op) {
    for (const Inflow *flow = op->inflows; flow < op->inflows + op->phase->inflows; flow++)
        for (int i = 0; i < flow->layout->count; i++)
            if (is_read(op, &flow->layout->spans[i]))
                return false;
    for (int i = 0; i < op->own_target->count; i++) {
        const Span *target = &op->own_target->spans[i];
        if (start_of(op, target) != start_of(op, &op->own_source->spans[i]) && is_read(op, target))
            return false;
    }
    return true;
}

static bool all_can_read(const Endpoint *self, const RankSet *targets) {
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        _Atomic uint64_t *word = &presence_of(self, peer)->can_read[self->rank / 64];
        if (set_has(targets, peer) && !(atomic_load(word) >> (self->rank % 64) & 1))
            return false;
    }
    return true;
}

/* The kernel takes longer over one copy than two cores that share a cache take over two. */
static bool all_near(const Endpoint *self, const RankSet *targets) {
    for (int peer = 0; peer < self->geometry.ranks; peer++)
        if (set_has(targets, peer) && !is_near(self->inboxes[peer].distance))
            return false;
    return true;
}

/* Offering a stream for single copy */

bool lend(Endpoint *self, const Operation *op, Outflow *flow, Ticket ticket, Header *header) {
    bool spare = ticket.slot < self->geometry.slots / 2; /* a loan cannot be evicted, so loans must not fill the pool */
    bool fit = op->disjoint && !flow->frames && has_lendable_size(flow->layout);
    if (!fit || !spare || (!self->lends_to_near && all_near(self, flow->targets)) || !all_can_read(self, flow->targets))
        return false;
    uint64_t *addresses = (uint64_t *)payload_of(header);
    for (int i = 0; i < flow->layout->count; i++)
        addresses[i] = start_of(op, &flow->layout->spans[i]);
    header->nbytes = (uint32_t)(flow->layout->count * sizeof(uint64_t));
    header->lent = true;
    flow->lent = header;
    return true;
}

void revoke_loan(const Endpoint *self, Outflow *flow) {
    RankSet holders = {0};
    if (flow->lent && still_held(self, flow->recent[0], &holders))
        atomic_store(&flow->lent->revoked, 1);
}

bool fetch(Endpoint *self, Operation *op, Inflow *flow, Header *header, int64_t limit) {
    int64_t nbytes = smaller(FETCH_BYTES, smaller(flow->length, limit) - flow->taken);
    if (nbytes <= 0 || atomic_load(&header->revoked))
        return false;
    if (header->nbytes != flow->layout->count * sizeof(uint64_t)) {
        op->outcome = UNREADABLE;
        return false;
    }
    const uint64_t *addresses = (const uint64_t *)payload_of(header);
    struct iovec here[MOST_SPANS], there[MOST_SPANS];
    size_t count = 0;
    ssize_t expected = 0;
    for (Walk walk = walk_over(flow->layout, flow->taken, nbytes); step(&walk); count++) {
        uintptr_t source = addresses[walk.index] + (walk.at - flow->layout->spans[walk.index].at);
        here[count] = (struct iovec){address(op, flow->layout, &walk), walk.nbytes};
        there[count] = (struct iovec){(void *)source, walk.nbytes};
        expected += walk.nbytes;
    }
    ssize_t copied = process_vm_readv(presence_of(self, flow->peer)->pid, here, count, there, count, 0);
    bool lender_died = copied < 0 && errno == ESRCH;
    /* Looked at after the copy, since only then is it sure that the memory was intact throughout. Without the lender
     * the call stalls, and the watch says why. */
    if (atomic_fetch_or(&header->revoked, 0) || lender_died)
        return false;
    if (copied != expected) {
        op->outcome = UNREADABLE;
        return false;
    }
    flow->taken += nbytes;
    op->moves++;
    return flow->taken == flow->length;
}
