"""The torch.distributed backend named `shardwise`. Only registering it is paid for at import."""

from typing import Any

import torch.distributed as dist

from shardwise.transport import BACKEND_NAME


def register() -> None:
    """Makes `init_process_group("shardwise")` work."""
    if dist.is_available() and BACKEND_NAME not in dist.Backend.backend_list:
        from shardwise._torch.patches import register_backend

        register_backend(BACKEND_NAME, _create)


def _create(options: Any, backend_options: Any) -> "dist.ProcessGroup":
    from shardwise.transport.backend.process_group import create

    return create(options)
