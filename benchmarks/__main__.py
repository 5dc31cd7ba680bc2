"""`make bench`, or `make bench ONLY="cartpole pong"`. docs/performance.md gives the method."""

import logging
import os
import secrets
import sys
import warnings

from benchmarks import (
    episodes,
    isolation,
    lengths,
    measure,
    plot,
    recordings,
    sandboxes,
    scaling,
    snapshots,
    untuned,
    vectors,
    waiting,
)

SECTIONS = {
    section.__name__: section
    for module in (
        vectors,
        untuned,
        episodes,
        waiting,
        isolation,
        sandboxes,
        recordings,
        snapshots,
        lengths,
        scaling,
    )
    for section in module.SECTIONS
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no such section: {unknown}; there are {', '.join(SECTIONS)}")
    os.environ["ENVSHARD_TOKEN"] = secrets.token_hex(16)
    logging.getLogger("envshard").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "the journal of")
    warnings.filterwarnings("ignore", ".*precision lowered")
    print("| work | figure | median | range | target |\n| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
    if len(measure.RATES) >= 4:
        plot.draw(measure.RATES, "build/throughput.svg")
