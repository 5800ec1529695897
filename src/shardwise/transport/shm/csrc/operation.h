/* A call under way: a plan, the tensors that it works on, and how far each of its streams has come. */
#pragma once

#include "endpoint.h"
#include "plan.h"

enum { WINDOW = 4 }; /* the most frames of a collective's stream that may wait to be read */

typedef enum { UNDER_WAY, DONE, DISAGREED, CANCELLED, OUT_OF_MEMORY, UNREADABLE } Status;

typedef struct {
    const Layout *layout;
    const RankSet *targets;
    int64_t frames, sent;
    Ticket recent[WINDOW];
    Header *lent; /* the frame with which the readers copy the stream out of our tensors, until they give it back */
} Outflow;

typedef struct {
    int peer;
    const Layout *layout;
    bool bound, done; /* bound: the first frame has come, and told the next three */
    uint64_t serial;
    int64_t length;
    bool differs;
    int64_t taken;
    char *buffer; /* for an UNSIZED plan */
    char *about;  /* kept for the error message */
    size_t about_bytes;
} Inflow;

typedef struct Operation {
    struct Operation *previous, *next;
    Status status;
    int awaited;       /* by this many threads that are spinning or asleep */
    bool tell_courier; /* when it ends */
    uint64_t moves; /* grows whenever the operation gets further */

    const Plan *plan;
    int64_t tag;
    char line[LINE_BYTES];
    const char *description;
    size_t description_bytes;
    char **tensors;

    const Phase *phase;
    int64_t phases_begun;
    const void *rest; /* of the plan */
    uint64_t serial, balance;
    Outflow *outflows;
    Inflow *inflows;
    const Layout *own_source, *own_target;
    int64_t own_done;
    bool compared;
    bool disjoint;  /* the phase is known to write nothing that it reads */
    Status outcome; /* if not DONE, what arrives is dropped, which leaves the group fit for its next call */
} Operation;

/* The caller fills in `tensors`, `line` and `description`. */
Operation *operation_new(const Plan *plan, int64_t tag);
void operation_free(Operation *op);

/* These need the endpoint's lock. */
void operation_post(Endpoint *self, Operation *op);
void operation_cancel(Endpoint *self, Operation *op);
bool advance_all(Endpoint *self);
Operation *foremost(const Endpoint *self, Operation *op);
void keep_abouts(Endpoint *self, Operation *op);
void find_waits(Endpoint *self, Operation *op, RankSet *absent, RankSet *behind);
