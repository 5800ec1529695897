"""Test classes whose every test runs on several ranks: as processes, or simulated in this one."""

import contextlib
import functools
import itertools
import sys
import unittest
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import runtime
from shardwise._torch.process_groups import as_default_group, table_per_thread
from shardwise.errors import RankError
from shardwise.mesh import DeviceMesh
from shardwise.runtime.simulated_backend import SimulatedProcessGroup
from shardwise.tensor import DTensor
from shardwise.tensor.pickling import allow_pickling

__all__ = [
    "NUM_DEVICES",
    "DTensorContinuousTestBase",
    "DTensorTestBase",
    "create_local_tensor_test_class",
    "map_local_for_rank",
    "map_local_tensor_for_rank",
    "maybe_run_for_local_tensor",
    "with_comms",
]

NUM_DEVICES = 4

Function = TypeVar("Function", bound=Callable[..., Any])

_NUMERIC = (Tensor, numpy.ndarray, numpy.generic, list, tuple, int, float, complex)


class DTensorTestBase(unittest.TestCase):
    """Runs each test, with its `setUp` and `tearDown`, in `world_size` processes, which start with the same seed.

    `rank` is the running rank's number, and `torch.distributed` is ready. `timeout` is the longest that one process
    waits for another, in seconds. A test fails with the traceback of the first rank that fails.
    """

    world_size: Any = NUM_DEVICES
    timeout: float = 300
    rank: Any = -1
    is_local_tensor_enabled: Any = False

    @property
    def device_type(self) -> str:
        """The ranks' type of device: "cuda" for processes that have a GPU each, and otherwise "cpu"."""
        return "cuda" if torch.cuda.device_count() >= self.world_size and not self.is_local_tensor_enabled else "cpu"

    def build_device_mesh(self) -> DeviceMesh:
        """A mesh of all the ranks on one axis."""
        return DeviceMesh(self.device_type, range(self.world_size))

    def init_manual_seed_for_rank(self) -> None:
        """Gives each rank a seed of its own."""
        torch.manual_seed(self.rank)

    def run_subtests(
        self, subtest_config: Mapping[str, Sequence[Any]], test_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        """Calls `test_fn` with each combination of the values in `subtest_config` as keyword arguments."""
        for values in itertools.product(*subtest_config.values()):
            test_fn(*args, **kwargs, **dict(zip(subtest_config, values, strict=True)))

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        equal_nan: bool = True,
        exact_dtype: bool = True,
        exact_device: bool = False,
        exact_stride: bool = False,
    ) -> None:
        """Compares tensors, numbers and nests of them as `torch.testing.assert_close` does, and the rest with `==`.

        A DTensor stands for its whole value, so every rank of its mesh must make the call.
        """
        options = {"atol": atol, "rtol": rtol, "equal_nan": equal_nan, "check_dtype": exact_dtype}
        try:
            _compare(first, second, {**options, "check_device": exact_device, "check_stride": exact_stride})
        except AssertionError as error:
            text = msg(str(error)) if callable(msg) else f"{error}\n{msg}" if msg else str(error)
            raise self.failureException(text) from None

    def assertNotEqual(self, first: Any, second: Any, msg: Any = None, **options: Any) -> None:
        """Fails where `assertEqual` would pass."""
        with self.assertRaises(self.failureException, msg=msg or f"{first!r} equals {second!r}"):
            self.assertEqual(first, second, **options)

    def assertNotWarn(self, callable: Callable[[], Any], msg: str = "") -> None:
        """Fails if the call gives any warning."""
        with warnings.catch_warnings(record=True, action="always") as given:
            callable()
        self.assertFalse([str(each.message) for each in given], msg)

    # unittest calls these three in the runner's process. Set-up and tear-down belong to the ranks.

    def _callSetUp(self) -> None:
        pass

    def _callTearDown(self) -> None:
        pass

    def _callTestMethod(self, method: Any) -> None:
        body = _RankBody(type(self), self._testMethodName)
        try:
            if self.is_local_tensor_enabled:
                with table_per_thread():
                    skips = runtime.simulate(body, ranks=self.world_size)
            else:
                skips = runtime.launch(body, ranks=self.world_size, timeout=self.timeout)
        except RankError as error:
            raise self.failureException(str(error)) from None
        for reason in skips:
            if reason is not None:
                self.skipTest(reason)


DTensorContinuousTestBase = DTensorTestBase  # in PyTorch, its tests share their processes


class _RankBody:
    """One rank's run of one test. It gives the reason if the test is skipped."""

    def __init__(self, cls: type[DTensorTestBase], name: str) -> None:
        self.cls, self.name = cls, name

    @property
    def __globals__(self) -> dict[str, Any]:
        """Lets the launcher import the test's slow libraries once for all ranks."""
        return vars(sys.modules.get(self.cls.__module__, sys.modules[__name__]))

    def __call__(self, rank: int) -> str | None:
        case = self.cls(self.name)
        case.rank = rank
        allow_pickling()
        with contextlib.ExitStack() as stack:
            if case.is_local_tensor_enabled:
                stack.enter_context(as_default_group(SimulatedProcessGroup(range(case.world_size))))
            else:
                self.cls.setUpClass()
                stack.callback(self.cls.tearDownClass)
            stack.callback(_clean_up, case)
            torch.manual_seed(0)
            try:
                case.setUp()
                stack.callback(case.tearDown)
                getattr(case, self.name)()
            except BaseException as error:
                if (reason := _skip_reason(error)) is None:
                    raise
                return reason
            if dist.is_initialized():  # Gloo fails a call whose peer has left
                dist.barrier()
        return None


def _clean_up(case: Any) -> None:
    """Unlike `doCleanups`, it lets an error through."""
    while case._cleanups:
        function, args, kwargs = case._cleanups.pop()
        function(*args, **kwargs)


def _skip_reason(error: BaseException) -> str | None:
    if isinstance(error, SystemExit):  # PyTorch's own decorators skip by an exit code
        skips = getattr(sys.modules.get("torch.testing._internal.common_distributed"), "TEST_SKIPS", {})
        return next((skip.message for skip in skips.values() if skip.exit_code == error.code), None)
    is_pytests = type(error) is getattr(getattr(sys.modules.get("pytest"), "skip", None), "Exception", None)
    return str(error) if isinstance(error, unittest.SkipTest) or is_pytests else None


def _compare(first: Any, second: Any, options: dict[str, Any]) -> None:
    pair = (first, second)
    if any(isinstance(each, Tensor | numpy.ndarray) for each in pair):
        _compare_tensors(first, second, options)
    elif all(isinstance(each, Mapping) for each in pair) and first.keys() == second.keys():
        for key in first:
            _compare(first[key], second[key], options)
    elif all(isinstance(each, list | tuple | range) for each in pair) and len(first) == len(second):
        for items in zip(first, second, strict=True):
            _compare(*items, options)
    elif any(isinstance(each, float | complex) for each in pair) and all(map(_is_number, pair)):
        torch.testing.assert_close(first + 0.0, second + 0.0, **{**options, "check_dtype": False})
    elif first != second:
        raise AssertionError(f"{first!r} != {second!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex)


def _compare_tensors(first: Any, second: Any, options: dict[str, Any]) -> None:
    sharded = [each for each in (first, second) if isinstance(each, DTensor)]
    if len(sharded) == 2 and first._layout.matches(second._layout) and not first._layout.partial:
        first, second = first.detach().to_local(), second.detach().to_local()  # which sends nothing
    else:
        first, second = (each.full_tensor().detach() if isinstance(each, DTensor) else each for each in (first, second))
    if any(each._layout.outside for each in sharded):  # the ranks of the mesh compare
        return
    if not all(isinstance(each, _NUMERIC) for each in (first, second)):
        raise AssertionError(f"{first!r} != {second!r}")
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        options = {**options, "check_dtype": False}
        like = first if isinstance(first, Tensor) else second
        dtype = like.dtype if isinstance(like, Tensor) and like.is_floating_point() else None
        first, second = (torch.as_tensor(each, dtype=dtype) for each in (first, second))
    torch.testing.assert_close(first, second, **options)


def with_comms(eager_init: Any = False, backend: str | None = None) -> Any:
    """Marks a test that communicates, with or without arguments. Every test's ranks are connected, so it only checks
    that the test is in a `DTensorTestBase`, where it has more than one."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, DTensorTestBase) and not dist.is_initialized():
                raise TypeError(f"{type(self).__name__} starts no ranks. Derive it from {__name__}.DTensorTestBase.")
            return test(self, *args, **kwargs)

        return checked

    return decorate(eager_init) if callable(eager_init) else decorate


def create_local_tensor_test_class(
    orig_cls: type[DTensorTestBase], skipped_tests: Collection[str] | None = None, base_class: type | None = None
) -> type[DTensorTestBase]:
    """A class with the same tests, less `skipped_tests`, that runs them under `sw.simulate`, in one process.

    Each rank has its own tensors, `rank` and `torch.distributed`, so sub-meshes work as on processes.
    """
    if not issubclass(orig_cls, DTensorTestBase):
        raise TypeError(f"{orig_cls.__name__} must derive from {__name__}.DTensorTestBase.")
    # Its own copies, since decorators that parametrize a class replace the tests in its namespace.
    members: dict[str, Any] = {name: test for name, test in vars(orig_cls).items() if name.startswith("test")}
    members |= {"is_local_tensor_enabled": True, "__module__": orig_cls.__module__}
    members |= {name: unittest.skip("It runs only on processes.")(lambda self: None) for name in skipped_tests or ()}
    bases = (orig_cls,) if base_class is None or issubclass(orig_cls, base_class) else (base_class, orig_cls)
    return type(f"{orig_cls.__name__}WithLocalTensor", bases, members)


def maybe_run_for_local_tensor(func: Function) -> Function:
    """Gives `func` back. In PyTorch it makes `func` run once for each rank, as all code does here."""
    return func


def map_local_for_rank(rank: int, func: Callable[[int], Any]) -> Any:
    """`func(rank)`."""
    return func(rank)


def map_local_tensor_for_rank(tensor: Any, rank: int, func: Callable[[Any, int], Any]) -> Any:
    """`func(tensor, rank)`."""
    return func(tensor, rank)
