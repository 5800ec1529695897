"""Microbatches as one more mesh axis, whose members run one after another in time.

A microbatch is a DTensor of the whole batch's shape, so every op that relates samples shows as a *crossing* of that
axis. `axis` has the mesh, `forward` and `totals` what crosses it, `taint` and `propagation` the values that are not
known yet, and `replay` those that can be worked out at once. `watch` puts them together, op by op, and `module_state`
starts every forward alike, by setting back the `tables` that the modules hold. A `moment` does that for a block that
is recomputed.
"""
