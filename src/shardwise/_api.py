"""The public names of the top-level package. Each layer lists its own in its `__all__`."""

# ruff: noqa: F403

from shardwise import collectives as collectives
from shardwise import pipelining as pipelining
from shardwise import sequence as sequence
from shardwise.errors import *
from shardwise.mesh import DeviceMesh as DeviceMesh
from shardwise.mesh import make_mesh as make_mesh
from shardwise.runtime import *
from shardwise.tensor import *
from shardwise.training import *
