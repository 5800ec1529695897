from xml.etree import ElementTree

import pytest

from shardwise.cli import main
from shardwise.pipelining import Schedule, drawing, make_schedule

SVG = "{http://www.w3.org/2000/svg}"


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["schedule", *map(str, arguments)])
    return stopped.value.code, *capsys.readouterr()


def test_command_draws_the_timeline_and_its_figures(capsys, tmp_path):
    code, out, _ = run(capsys, "1f1b", "--ranks", 4, "--microbatches", 8, "--svg", tmp_path / "out.svg")
    schedule = make_schedule("1f1b", 4, 8)
    assert code == 0 and "idle share 27.3%, peak live microbatches 4" in out
    assert Schedule.parse("\n".join(line for line in out.splitlines() if line.startswith("rank"))) == schedule

    groups = ElementTree.parse(tmp_path / "out.svg").findall(f"{SVG}g")
    boxes = {group.findtext(f"{SVG}title"): group.find(f"{SVG}rect") for group in groups}
    assert set(boxes) == set(map(str, schedule.starts))
    origin, cell = int(boxes["0F0"].get("x")), int(boxes["0F0"].get("width"))
    assert all(int(boxes[str(action)].get("x")) == origin + cell * start for action, start in schedule.starts.items())


def test_mistakes_get_one_line(capsys, tmp_path):
    for arguments, message in [
        (["nope"], "Choose one of gpipe"),
        (["zbv", "--ranks", 0], "positive integer"),
        (["zbv", "--svg", tmp_path / "missing" / "out.svg"], "No such file"),
    ]:
        code, out, error = run(capsys, *arguments)
        assert (code, out) == (1, "") and message in error and error.count("\n") == 1


def test_folding_keeps_every_action_whole():
    schedule = make_schedule("dualpipe-v", 3, 12)
    lines = [line for line in drawing.folded(schedule, 60).splitlines() if line]
    assert max(map(len, lines)) <= 60
    rows = [
        " ".join(word for line in lines[rank::3] for word in line.split()[2:] if word.strip("-")) for rank in range(3)
    ]
    assert Schedule.parse("\n".join(rows)) == schedule
