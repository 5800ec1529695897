/* Single-copy transfer. A sender lends its tensors, and the receivers copy them with process_vm_readv. Where the kernel
 * forbids that, nobody is found readable and all data passes through the slots. */
#pragma once

#include "operation.h"

void show_mark(Endpoint *self);
int probe_peers(Endpoint *self, bool lends_to_near);

/* About the current phase. */
bool is_worth_lending(const Operation *op);
bool reads_nothing_it_writes(const Operation *op);

/* Makes `header`, a stream's first frame, a single copy of the whole stream, if it can. */
bool lend(Endpoint *self, const Operation *op, Outflow *flow, Ticket ticket, Header *header);
void revoke_loan(const Endpoint *self, Outflow *flow);

/* Copies the next part of a single-copy stream, up to `limit`. True once all of it is here. */
bool fetch(Endpoint *self, Operation *op, Inflow *flow, Header *header, int64_t limit);
