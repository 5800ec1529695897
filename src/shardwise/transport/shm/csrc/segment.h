/* What the ranks of one host share. Each rank has a presence, a pool of slots that only it fills, and one queue from
 * every other rank, which lists the slots addressed to it. Fresh memory, all zeros, is a valid initial state. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_RANKS = 256,
    MASK_WORDS = MAX_RANKS / 64,
    CACHE_LINE = 64,
    PAGE = 4096,
    LINE_BYTES = 120,
    DESCRIPTION_BYTES = 8000,
};

typedef struct {
    uint64_t words[MASK_WORDS];
} RankSet;

static inline bool set_has(const RankSet *set, int rank) { return set->words[rank / 64] >> (rank % 64) & 1; }
static inline void set_add(RankSet *set, int rank) { set->words[rank / 64] |= UINT64_C(1) << (rank % 64); }

typedef struct {
    alignas(CACHE_LINE) _Atomic uint32_t bell; /* counts the events that concern this rank; its callers sleep on it */
    _Atomic uint32_t sleepers;
    _Atomic uint32_t unattended;   /* calls are under way, and only the courier can move them */
    _Atomic uint32_t courier_bell; /* what the courier thread sleeps on */
    _Atomic uint32_t courier_asleep;
    alignas(CACHE_LINE) _Atomic uint32_t starved; /* out of slots: readers should move its frames to their heaps */
    _Atomic uint32_t gone;
    _Atomic int32_t cpu; /* one more than the core that the rank last ran on */
    alignas(CACHE_LINE) int32_t pid;
    uint64_t mark, mark_address;          /* a peer that finds `mark` at this address can read this very process */
    _Atomic uint64_t can_read[MASK_WORDS]; /* the peers whose memory this rank can read */
} Presence;

/* It has room for the sender's whole pool, so it cannot overflow and needs no shared head. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint32_t tail;
    uint16_t slots[];
} Queue;

/* The ranks that have yet to read a slot. The slot is free when there are none. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t words[MASK_WORDS];
} Readers;

/* The start of a slot. `nbytes` of payload follow, and in the first frame of a stream an About follows those. */
typedef struct {
    uint64_t context; /* the group */
    int64_t tag;      /* the call's number, or a message's tag */
    uint64_t serial;  /* tells this stream from the sender's other streams */
    int64_t at;       /* the payload's place in the stream */
    int64_t length;   /* of the whole stream */
    uint64_t digest;  /* of all that the ranks must agree on */
    uint64_t balance; /* sums to zero over the members if what is sent is what is expected */
    uint32_t nbytes;
    uint16_t about_bytes;
    bool lent;               /* the payload is the addresses of the whole stream's spans in the sender */
    _Atomic uint8_t revoked; /* the sender no longer keeps that memory as it was */
} Header;

_Static_assert(sizeof(Header) == CACHE_LINE, "the payload must begin on a cache line");

/* For the error message. It is read only when the digests differ. */
typedef struct {
    char line[LINE_BYTES];
    char description[DESCRIPTION_BYTES];
} About;

typedef struct {
    int ranks;
    int slots;     /* in each rank's pool; a power of two */
    int64_t chunk; /* the most payload in a frame; a multiple of CACHE_LINE */
    size_t queue_stride, slot_stride;
    size_t queues_at, readers_at, slots_at, size;
} Geometry;

static inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

static inline Geometry measure(int ranks, int slots, int64_t chunk) {
    Geometry g = {.ranks = ranks, .slots = slots, .chunk = chunk};
    size_t n = (size_t)ranks;
    g.queue_stride = round_up(offsetof(Queue, slots) + slots * sizeof(uint16_t), CACHE_LINE);
    g.slot_stride = round_up(sizeof(Header) + chunk + sizeof(About), PAGE);
    g.queues_at = n * sizeof(Presence);
    g.readers_at = g.queues_at + n * n * g.queue_stride;
    g.slots_at = round_up(g.readers_at + n * slots * sizeof(Readers), PAGE);
    g.size = g.slots_at + n * slots * g.slot_stride;
    return g;
}
