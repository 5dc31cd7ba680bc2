"""A vector's latest results, as a checkpoint holds them."""

from collections.abc import Sequence

from envshard.core.steps.blocks import Owner
from envshard.errors import UsageError
from envshard.formats import checkpoints, columns
from envshard.protocol.frames import encoded_final
from envshard.sync.results import Receipt, Results


def save(owner: Owner, receipts: list[Receipt]) -> list[checkpoints.Row]:
    """A signal handler may save when results have been handed over, and not yet returned."""
    results: Results = owner.inbox
    for receipt in receipts:
        results.take_back(receipt)
    try:
        return _rows(results, owner)
    finally:
        for indices, _ in receipts:
            results.hand_over(indices)


def restore(owner: Owner, rows: Sequence[checkpoints.Row]) -> None:
    results: Results = owner.inbox
    for index, row in enumerate(rows):
        results.put_saved(index, row.observation, row.score, row.info)
        if row.next == "reset":
            owner.stopped.add(index)
        elif row.next == "autoreset" and owner.resets_next:
            owner.ended.write(index, 1, 1)
        if row.owed:
            results.expect([index])
            results.ready.append(index)
            if row.final:
                results.finals[index] = b"", row.final[0], b"", row.final[1]


def _rows(results: Results, owner: Owner) -> list[checkpoints.Row]:
    if errors := [*results.errors.values(), *results.losses.values()]:
        raise UsageError(f"take this with recv or reset before save: {errors[0]}")
    scores = results.score_rows.tolist()
    everyone = [*range(len(scores))]
    infos = results.infos.encoded(everyone)
    observations = columns.encoded(results.observations.get())
    return [
        checkpoints.Row(
            "reset" if i in owner.stopped else "autoreset" if owner.has_ended(i) else "step",
            observations[i],
            scores[i],
            infos[i],
            encoded_final(results.finals[i]) if i in results.finals else None,
            i in results.owed,
        )
        for i in everyone
    ]
