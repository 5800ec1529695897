import torch

# Without a device, test_on_stand_in.py runs that folder in a process that has the stand-in.
collect_ignore = [] if torch.cuda.is_available() else ["on_device"]
