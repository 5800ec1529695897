"""The errors and warnings that shardwise raises. A bad argument is a plain ValueError or TypeError."""


class ShardwiseError(RuntimeError):
    """The base of shardwise's own errors."""


class CollectiveError(ShardwiseError):
    """Ranks disagree on a call, deadlock, time out or lose a peer."""


class RankError(ShardwiseError):
    """A rank of `launch` or `simulate` failed. `rank` is the one that failed first."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.rank)


class CheckpointError(ShardwiseError):
    """A checkpoint is damaged, missing, or does not fit the model."""


class FallbackWarning(UserWarning):
    """An op had no rule for its operands' placements, so they were gathered. The result is right, but slower."""
