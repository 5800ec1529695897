import signal

from tests.runtime.processes import Command, python, script

RUN = ("-m", "shardwise", "run", "-n", "2")


def test_a_script_gets_its_arguments_its_folder_and_a_world(tmp_path):
    script(tmp_path, "VALUE = 5", "neighbour.py")
    text = """
        import atexit, sys, torch, torch.distributed as dist, neighbour, shardwise as sw
        dist.init_process_group("gloo")
        with sw.record() as log:
            total = sw.collectives.all_reduce(torch.tensor(neighbour.VALUE)).item()
        assert len(set(sw.collectives.all_gather_object(torch.initial_seed()))) == 2
        atexit.register(print, __name__, sw.rank(), total, log[0].transport, *sys.argv[1:])
        dist.destroy_process_group()
    """
    code, output, errors = python(*RUN, script(tmp_path, text), "-n", "7", "--help")
    assert (code, errors) == (0, "")
    assert sorted(output.splitlines()) == [f"__main__ {rank} 10 shm -n 7 --help" for rank in range(2)]


def test_only_the_first_failure_is_shown(tmp_path):
    text = """
        import shardwise as sw
        if sw.rank() == 1:
            raise KeyError("[bold]the cause")
        sw.collectives.barrier()
    """
    code, _, errors = python(*RUN, script(tmp_path, text))
    assert (code, errors.count("Traceback")) == (1, 1)
    assert errors.startswith("error: rank 1 failed")
    assert errors.endswith("KeyError: '[bold]the cause'\n")


def test_a_ranks_exit_code_is_the_commands(tmp_path):
    text = "import sys, shardwise as sw; sys.exit(7) if sw.rank() else sw.collectives.barrier()"
    assert python(*RUN, script(tmp_path, text)) == (7, "", "error: rank 1 exited with code 7.\n")


def test_ranks_that_handle_sigterm_get_time_until_a_second_signal(tmp_path):
    text = """
        import signal, time

        def save(*_):
            time.sleep(2.5)
            print("saved")

        signal.signal(signal.SIGTERM, save)
        print("running")
        time.sleep(600)
    """
    with Command(*RUN, script(tmp_path, text)) as command:
        assert [command.line(), command.line()] == ["running\n"] * 2
        command.process.terminate()
        assert [command.line(), command.line()] == ["saved\n"] * 2
        command.process.terminate()
        assert command.finish() == (128 + signal.SIGTERM, "", "")
