"""Draws a schedule's timeline, for a terminal and as SVG."""

from html import escape

from shardwise.pipelining.actions import DURATION
from shardwise.pipelining.schedule import Schedule

KINDS = {"F": "forward", "B": "backward", "I": "input pass", "W": "weight pass"}
# For a rank's first, third, ... stage, and for those in between.
_FILLS = {
    "F": ("#a9cdf2", "#2166ac"),
    "B": ("#a8dbb0", "#1b7837"),
    "I": ("#f9cf8e", "#b35806"),
    "W": ("#d5c0e8", "#762a83"),
}
_IDLE = "#efefef"
_CELL, _ROW, _MARGIN, _LEFT, _TOP = 24, 34, 16, 76, 64  # pixels


def title(schedule: Schedule) -> str:
    counts = {"rank": schedule.ranks, "stage": schedule.stages, "microbatch": schedule.microbatches}
    plural = {"rank": "ranks", "stage": "stages", "microbatch": "microbatches"}
    return f"{schedule.name}: " + ", ".join(f"{n} {word if n == 1 else plural[word]}" for word, n in counts.items())


def figures(schedule: Schedule) -> str:
    each = " (counted for each of a rank's stages)" if schedule.stages > schedule.ranks else ""
    return f"idle share {schedule.idle_fraction:.1%}, peak live microbatches {schedule.peak_microbatches}{each}"


def folded(schedule: Schedule, columns: int) -> str:
    """`str(schedule)`, continued in further bands where it is wider than `columns`."""
    lines = str(schedule).splitlines()
    label = lines[0].index(":") + 2
    cell = 1 + max(len(str(action)) for action in schedule.starts)
    step = max(1, (columns - label) // cell) * cell
    starts = range(label, max(map(len, lines)), step)
    bands = [[(line[:label] + line[start : start + step]).rstrip() for line in lines] for start in starts]
    return "\n\n".join("\n".join(band) for band in bands)


def svg(schedule: Schedule) -> str:
    """A row for each rank, and in it a box for each action that shows the microbatch above the stage."""
    bottom = _TOP + schedule.ranks * _ROW
    width, height = max(_LEFT + schedule.length * _CELL + _MARGIN, 640), bottom + 62
    shapes = [
        _box(0, 0, width, height, "white"),
        _text(_MARGIN, 26, title(schedule), 'font-size="16" font-weight="bold"'),
        _text(_MARGIN, 47, figures(schedule)),
    ]
    for rank, row in enumerate(schedule.actions):
        top, stages = _TOP + rank * _ROW, schedule.stages_of(rank)
        shapes += [_text(_MARGIN, top + 21, f"rank {rank}"), _box(_LEFT, top, schedule.length * _CELL, _ROW, _IDLE)]
        for action in row:
            left, span = _LEFT + schedule.starts[action] * _CELL, DURATION[action.kind] * _CELL
            dark = stages.index(action.stage) % 2
            ink = f'text-anchor="middle" fill="{"white" if dark else "black"}"'
            box = _box(left, top, span, _ROW, _FILLS[action.kind][dark])
            microbatch = _text(left + span // 2, top + 16, str(action.microbatch), ink)
            stage = _text(left + span // 2, top + 28, f"s{action.stage}", f'{ink} font-size="9"')
            shapes.append(f"<g><title>{action}</title>{box}{microbatch}{stage}</g>")
    used = {action.kind for action in schedule.starts}
    legend = [(name, _FILLS[kind][0]) for kind, name in KINDS.items() if kind in used] + [("idle", _IDLE)]
    for place, (name, fill) in enumerate(legend):
        left = _LEFT + 110 * place
        shapes += [_box(left, bottom + 12, 16, 16, fill), _text(left + 21, bottom + 25, name)]
    shapes.append(
        _text(_LEFT, bottom + 48, "Time runs to the right. A box shows its microbatch, and below that its stage.")
    )
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _box(left: int, top: int, width: int, height: int, fill: str) -> str:
    return f'<rect x="{left}" y="{top}" width="{width}" height="{height}" fill="{fill}" stroke="white"/>'


def _text(left: int, baseline: int, text: str, style: str = "") -> str:
    return f'<text x="{left}" y="{baseline}"{style and " " + style}>{escape(text, quote=False)}</text>'
