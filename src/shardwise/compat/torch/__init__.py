"""`torch.distributed`'s `device_mesh`, `tensor` and `pipelining`, under their own names, on shardwise's classes."""

from shardwise.compat.torch.device_mesh import DeviceMesh, init_device_mesh

__all__ = ["DeviceMesh", "init_device_mesh"]
