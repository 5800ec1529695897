/* One rank's end of the segment: it fills its own slots, and keeps the frames that others sent until they are used.
 * Except for the bells, everything here needs `lock`. */
#pragma once

#include <pthread.h>

#include "segment.h"

typedef struct Frame {
    struct Frame *next;
    Header *header; /* in the sender's slot, or on our heap once evicted */
    int slot;       /* -1 once evicted */
    bool claimed;   /* some operation has taken this first frame as the start of its stream */
} Frame;

typedef struct {
    Frame *first, **end;
    uint32_t head; /* how far the sender's queue has been read */
    int in_slots;  /* frames that are not evicted */
    int distance;  /* the score of sense_distance */
} Inbox;

/* One use of one of our slots. */
typedef struct {
    int slot;
    uint64_t use;
} Ticket;

typedef struct {
    char *base;
    Geometry geometry;
    int rank;
    int64_t spin_ns;
    pthread_mutex_t lock;
    Inbox *inboxes;
    uint64_t *uses; /* how often each of our slots has been filled */
    uint64_t serials;
    uint64_t mark;
    size_t evicted_bytes;
    bool short_of_slots; /* in the current pass */
    bool lends_to_near;
    bool closed;

    struct Operation *first, *last; /* those under way, in the order of their posting */
    _Atomic int callers;            /* threads that are posting or waiting */
    bool news;                      /* an operation that the courier should report has ended */
    _Atomic int64_t waited_ns;
} Endpoint;

static inline Presence *presence_of(const Endpoint *self, int rank) { return (Presence *)self->base + rank; }
static inline char *payload_of(Header *header) { return (char *)(header + 1); }
static inline char *about_of(Header *header) { return payload_of(header) + header->nbytes; }

bool endpoint_init(Endpoint *self, char *base, Geometry geometry, int rank, int64_t spin_ns);
void endpoint_destroy(Endpoint *self);

/* Sending. `take_slot` gives NULL, and asks the readers to make room, if the pool is used up. */
Header *take_slot(Endpoint *self, Ticket *ticket);
bool any_far(const Endpoint *self, const RankSet *targets);
void publish(Endpoint *self, Ticket ticket, const RankSet *targets);
bool still_held(const Endpoint *self, Ticket ticket, RankSet *holders);
void add_all_holders(const Endpoint *self, RankSet *holders);

/* Receiving. */
void collect_frames(Endpoint *self);
void release_frame(Endpoint *self, int peer, Frame *frame);
void discard_frames(Endpoint *self, uint64_t context);
void evict_for_the_starved(Endpoint *self, bool without_limit);

/* Bells. */
int64_t now_ns(void);
void ring(const Endpoint *self, int rank);
void ring_courier(const Endpoint *self, int rank);
bool sleep_on(_Atomic uint32_t *bell, uint32_t seen, int64_t ns); /* false if a signal came */
