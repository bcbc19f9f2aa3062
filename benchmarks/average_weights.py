"""Average a run's final weights with its initial ones, which can score better than either.

    python benchmarks/average_weights.py BEFORE AFTER OUTPUT

AFTER must be trained from BEFORE: independently trained weights cannot be averaged.
"""

import sys
from pathlib import Path

from otvm_cli.checkpoints import load_model, resolve_weights, save_model


def main(before, after, output):
    before, after = resolve_weights(before), resolve_weights(after)
    model = load_model(after, with_tracker=False)
    start, end = load_model(before, with_tracker=False).state_dict(), model.state_dict()
    model.load_state_dict({name: (start[name] + end[name]) / 2 for name in end})
    save_model(model, Path(output), {"licence": after.licence})


if __name__ == "__main__":
    main(*sys.argv[1:])
