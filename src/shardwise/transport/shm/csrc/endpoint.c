#include "endpoint.h"

#include <stdlib.h>
#include <string.h>

#include "copying.h"

/* Past this many evicted bytes a rank that is busy lets its senders wait, so that a fast sender cannot fill memory. */
static const size_t EVICTION_LIMIT = (size_t)256 << 20;

static Queue *queue_of(const Endpoint *self, int sender, int receiver) {
    const Geometry *g = &self->geometry;
    return (Queue *)(self->base + g->queues_at + ((size_t)sender * g->ranks + receiver) * g->queue_stride);
}

static Readers *readers_of(const Endpoint *self, int rank, int slot) {
    return (Readers *)(self->base + self->geometry.readers_at) + (size_t)rank * self->geometry.slots + slot;
}

static Header *slot_of(const Endpoint *self, int rank, int slot) {
    const Geometry *g = &self->geometry;
    return (Header *)(self->base + g->slots_at + ((size_t)rank * g->slots + slot) * g->slot_stride);
}

static int mask_words(const Endpoint *self) { return (self->geometry.ranks + 63) / 64; }

static size_t frame_bytes(const Header *header) { return sizeof(Header) + header->nbytes + header->about_bytes; }

bool endpoint_init(Endpoint *self, char *base, Geometry geometry, int rank, int64_t spin_ns) {
    *self = (Endpoint){.base = base, .geometry = geometry, .rank = rank, .spin_ns = spin_ns};
    self->inboxes = calloc(geometry.ranks, sizeof(Inbox));
    self->uses = calloc(geometry.slots, sizeof(uint64_t));
    if (!self->inboxes || !self->uses) {
        free(self->inboxes);
        free(self->uses);
        return false;
    }
    for (int peer = 0; peer < geometry.ranks; peer++)
        self->inboxes[peer].end = &self->inboxes[peer].first;
    pthread_mutex_init(&self->lock, NULL);
    return true;
}

void endpoint_destroy(Endpoint *self) {
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        for (Frame *frame = self->inboxes[peer].first, *next; frame; frame = next) {
            next = frame->next;
            if (frame->slot < 0)
                free(frame->header);
            free(frame);
        }
    }
    free(self->inboxes);
    free(self->uses);
}

/* Sending */

static bool add_readers(const Endpoint *self, int slot, RankSet *holders) {
    uint64_t any = 0;
    for (int word = 0; word < mask_words(self); word++) {
        uint64_t bits = atomic_load(&readers_of(self, self->rank, slot)->words[word]);
        holders->words[word] |= bits;
        any |= bits;
    }
    return any != 0;
}

bool still_held(const Endpoint *self, Ticket ticket, RankSet *holders) {
    return self->uses[ticket.slot] == ticket.use && add_readers(self, ticket.slot, holders);
}

void add_all_holders(const Endpoint *self, RankSet *holders) {
    for (int slot = 0; slot < self->geometry.slots; slot++)
        add_readers(self, slot, holders);
}

/* The lowest one, so that the few slots in use stay in the cache and the others are never touched. */
static int free_slot(const Endpoint *self, RankSet *holders) {
    for (int slot = 0; slot < self->geometry.slots; slot++)
        if (!add_readers(self, slot, holders))
            return slot;
    return -1;
}

static void strike_reader(const Endpoint *self, int owner, int slot, int reader) {
    atomic_fetch_and(&readers_of(self, owner, slot)->words[reader / 64], ~(UINT64_C(1) << (reader % 64)));
}

static void ask_for_room(const Endpoint *self, const RankSet *holders) {
    bool asked_before = atomic_exchange(&presence_of(self, self->rank)->starved, 1);
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        if (!set_has(holders, peer))
            continue;
        if (atomic_load(&presence_of(self, peer)->gone)) {
            for (int slot = 0; slot < self->geometry.slots; slot++)
                strike_reader(self, self->rank, slot, peer);
        } else if (!asked_before) {
            ring(self, peer);
            ring_courier(self, peer);
        }
    }
}

Header *take_slot(Endpoint *self, Ticket *ticket) {
    if (self->short_of_slots) /* a later message must not overtake the one that found no slot */
        return NULL;
    RankSet holders = {0};
    int slot = free_slot(self, &holders);
    if (slot < 0) {
        ask_for_room(self, &holders);
        slot = free_slot(self, &holders); /* a reader that let go before it could see the request will not ring */
    }
    if (slot < 0) {
        self->short_of_slots = true;
        return NULL;
    }
    _Atomic uint32_t *starved = &presence_of(self, self->rank)->starved;
    if (atomic_load_explicit(starved, memory_order_relaxed))
        atomic_store(starved, 0);
    *ticket = (Ticket){slot, ++self->uses[slot]};
    return slot_of(self, self->rank, slot);
}

bool any_far(const Endpoint *self, const RankSet *targets) {
    for (int peer = 0; peer < self->geometry.ranks; peer++)
        if (set_has(targets, peer) && is_far(self->inboxes[peer].distance))
            return true;
    return false;
}

void publish(Endpoint *self, Ticket ticket, const RankSet *targets) {
    Readers *readers = readers_of(self, self->rank, ticket.slot);
    for (int word = 0; word < mask_words(self); word++)
        atomic_store_explicit(&readers->words[word], targets->words[word], memory_order_relaxed);
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        if (!set_has(targets, peer))
            continue;
        Queue *queue = queue_of(self, self->rank, peer);
        uint32_t tail = atomic_load_explicit(&queue->tail, memory_order_relaxed);
        queue->slots[tail & (self->geometry.slots - 1)] = (uint16_t)ticket.slot;
        atomic_store_explicit(&queue->tail, tail + 1, memory_order_release);
        ring(self, peer);
    }
}

/* Receiving */

void collect_frames(Endpoint *self) {
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        Inbox *inbox = &self->inboxes[peer];
        Queue *queue = queue_of(self, peer, self->rank);
        uint32_t tail = atomic_load_explicit(&queue->tail, memory_order_acquire);
        for (; inbox->head != tail; inbox->head++) {
            Frame *frame = malloc(sizeof(Frame));
            if (!frame)
                return; /* it stays in the queue */
            int slot = queue->slots[inbox->head & (self->geometry.slots - 1)];
            *frame = (Frame){.header = slot_of(self, peer, slot), .slot = slot};
            if (inbox->head % 8 == 0)
                sense_distance(&inbox->distance, frame->header);
            *inbox->end = frame;
            inbox->end = &frame->next;
            inbox->in_slots++;
        }
    }
}

static void give_slot_back(Endpoint *self, int peer, Frame *frame) {
    bool awaited = frame->header->lent || frame->header->at + frame->header->nbytes < frame->header->length;
    strike_reader(self, peer, frame->slot, self->rank);
    frame->slot = -1;
    self->inboxes[peer].in_slots--;
    if (awaited || atomic_load(&presence_of(self, peer)->starved))
        ring(self, peer);
}

void release_frame(Endpoint *self, int peer, Frame *frame) {
    Inbox *inbox = &self->inboxes[peer];
    Frame **link = &inbox->first;
    while (*link != frame)
        link = &(*link)->next;
    *link = frame->next;
    if (!frame->next)
        inbox->end = link;
    if (frame->slot >= 0) {
        give_slot_back(self, peer, frame);
    } else {
        self->evicted_bytes -= frame_bytes(frame->header);
        free(frame->header);
    }
    free(frame);
}

void discard_frames(Endpoint *self, uint64_t context) {
    collect_frames(self);
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        for (Frame *frame = self->inboxes[peer].first, *next; frame; frame = next) {
            next = frame->next;
            if (frame->header->context == context)
                release_frame(self, peer, frame);
        }
    }
}

static void evict(Endpoint *self, int peer, Frame *frame) {
    size_t nbytes = frame_bytes(frame->header);
    Header *copy = malloc(nbytes);
    if (!copy)
        return; /* the sender goes on waiting */
    memcpy(copy, frame->header, nbytes);
    give_slot_back(self, peer, frame);
    frame->header = copy;
    self->evicted_bytes += nbytes;
}

void evict_for_the_starved(Endpoint *self, bool without_limit) {
    if (self->evicted_bytes > EVICTION_LIMIT && !without_limit)
        return;
    for (int peer = 0; peer < self->geometry.ranks; peer++) {
        if (!self->inboxes[peer].in_slots || !atomic_load(&presence_of(self, peer)->starved))
            continue;
        for (Frame *frame = self->inboxes[peer].first; frame; frame = frame->next)
            if (frame->slot >= 0 && !frame->header->lent)
                evict(self, peer, frame);
    }
}
