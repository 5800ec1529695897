/* Who moves the operations on: any thread that waits for one, or else the rank's courier. These take the lock. */
#pragma once

#include "operation.h"

typedef struct {
    bool post;     /* the operation is new */
    bool overdue;  /* it has waited long, perhaps for a sender that only we can unblock */
    int64_t ns;    /* the longest to wait; with 0, only what can be done at once is done */
} Effort;

/* Returns when the operation ends, when the time is up, or when a signal comes. */
Status drive(Endpoint *self, Operation *op, Effort effort);

/* The courier's loop. Returns when an operation with `tell_courier` has ended, or when the time is up. */
void serve(Endpoint *self, int64_t ns);

void close_endpoint(Endpoint *self);
