import resource

import pytest

import shardwise as sw


def test_too_low_a_limit_is_named():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, limits[1]))
    try:
        with pytest.raises(sw.ShardwiseError, match=r"at least 24 open files.*\(ulimit -n\) is 20"):
            sw.launch(print, ranks=2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
