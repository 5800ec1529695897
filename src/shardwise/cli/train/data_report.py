"""What the user hears about the data before training: the rows that are lost, and one sample."""

import itertools
from collections.abc import Iterator

from shardwise import collectives
from shardwise.cli.data.batches import IGNORED_LABEL, Batches, Census, Sample
from shardwise.cli.sources import Source
from shardwise.runtime.world import current

_SHOWN_CHARACTERS = 400


def take_census(batches: Batches, source: Source, length: int) -> Census:
    """The ranks share one pass over the corpus, so that a row which the template refuses stops no run half-way."""
    found: Census | ValueError
    try:
        found = sum(map(batches.census, range(current().rank, batches.pools, current().size)), Census())
    except ValueError as error:
        found = error
    total = Census()
    for part, left_out in collectives.all_gather_object((found, source.left_out)):
        if isinstance(part, ValueError):
            raise part
        total += part
        source.left_out.update(left_out | source.left_out)
    if not total.sequences:
        causes = " ".join(troubles(total, length)) or "No document has two tokens."
        raise ValueError(f"There is nothing to predict in {batches.corpus.name}. {causes}")
    return total


def troubles(census: Census, length: int) -> Iterator[str]:
    fates = {
        "cut off": f"are skipped, since --seq-len {length} cuts off all their targets",
        "shortened": f"lose some of their targets to --seq-len {length}",
        "unanswered": "are skipped, since they have no assistant message to learn",
    }
    for trouble, fate in fates.items():
        if count := census.troubles[trouble]:
            yield f"{count:,} of {census.rows:,} rows {fate} (such as {census.places[trouble]})."


def marked(sample: Sample, source: Source) -> str:
    """The sample's text, with its targets in [[ ]]."""
    is_target = [place > 0 and label != IGNORED_LABEL for place, label in enumerate(sample.labels)]
    parts = []
    for learned, run in itertools.groupby(zip(is_target, sample.tokens, strict=True), key=lambda pair: pair[0]):
        text = abridged(source.decode([token for _, token in run]))
        parts.append(f"[[{text}]]" if learned else text)
    return "".join(parts)


def abridged(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return (text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}").replace("\n", "\\n")
