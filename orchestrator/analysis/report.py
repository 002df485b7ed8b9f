"""Builds a run's report in one pass over its rollouts, without reading a trajectory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.analysis import comparable, ranking
from orchestrator.analysis.breakdown import Column
from orchestrator.analysis.figures import Report, VariantReport
from orchestrator.analysis.runs import Part, Run, evaluations_apart, listed
from orchestrator.analysis.summary import summary_of
from orchestrator.analysis.tally import Tally
from orchestrator.ledger import files, scan
from orchestrator.ledger.records import decode_task
from orchestrator.ledger.token_events import token_events
from orchestrator.ledger.totals import StoredVariant, Subtotal, Totals, totals

MIXED_VERSIONS = "These rollouts were drawn for training, so the figures mix policy versions."
_TOKEN_EVENTS = {
    "split": "turns did not extend the token ids before them, and so began a new record. vLLM reads the ids "
    "that it is sent only if it was started with --enable-prompt-token-ids.",
    "branch": "token records are those of an agent's other conversations, or of a history that it rewrote.",
    "left_out": "turns are in no token record, because their ids were missing or in doubt.",
}


class _Counts(NamedTuple):
    """What SQLite adds up by itself, for one part of a run."""

    totals: Totals
    token_events: list[tuple[Counter[str], int]]


class Analysis(NamedTuple):
    report: Report
    tallies: dict[str, Tally]
    """What plots need."""


def analyse(run: Run, by: Sequence[str] = (), *, plots: bool = True) -> Analysis:
    """Without `plots`, it reads nothing that only plots and their examples show."""
    run = evaluations_apart(run)
    for name in by:
        _check_column(run, Column(name))
    with ThreadPoolExecutor(1) as thread:
        # SQLite counts on another core meanwhile. A live run is counted last, so that no total lags behind.
        early = [None if files.is_live(part.folder) else thread.submit(_count, part) for part in run.parts]
        tallies = _tally(run, [Column(name) for name in dict.fromkeys(by)], plots)
        counts = [own.result() if own else _count(part) for part, own in zip(run.parts, early, strict=True)]
    dbs, shards = tuple(part.db for part in run.parts), [own.totals for own in counts]
    summary, sums = summary_of(dbs, shards), _scored_sums(shards)
    spent = {variant.name: variant for variant in summary.variants}
    variants = {
        name: tally.report(spent[name], sums[name], run.provenance(name)) for name, tally in tallies.items()
    }
    pending = sum(variant.pending for variant in variants.values())
    notes = [
        run.missing,
        pending and f"The run is not finished: {pending:,} rollouts are pending, and figures may still move.",
        *(_training_notes(run.parts[0]) if run.on_demand else ()),
    ]
    token_records, token_notes = _token_records(counts)
    summary.warnings += token_notes
    summary.warnings[:0] = [note for note in notes if isinstance(note, str)]
    sets = comparable.comparable_sets(run)
    leaderboards, overall = ranking.rank(sets, tallies, variants, summary.max_failure_rate)
    complete = not (pending or run.missing)
    report = Report(list(variants.values()), leaderboards, overall, complete, summary, token_records)
    return Analysis(report, tallies)


def _count(part: Part) -> _Counts:
    with files.reading(part.folder) as db:  # a connection belongs to one thread
        return _Counts(totals(db, apart=True), list(token_events(db)))


def _scored_sums(shards: list[Totals]) -> dict[str, list[Subtotal]]:
    """By the variant's name."""
    sums: defaultdict[str, list[Subtotal]] = defaultdict(list)
    for shard in shards:
        names = {(variant.no, variant.evaluations): variant.name for variant in shard.variants}
        for row in shard.subtotals:
            if row.status == "scored":
                sums[names[row.variant, row.evaluation]].append(row)
    return sums


def _check_column(run: Run, column: Column) -> None:
    """Before the pass over the rollouts, so that a mistyped name costs little."""
    for part in run.parts:
        for task_set in dict.fromkeys(variant.task_set for variant in part.variants.values()):
            for tasks in scan.task_pages(part.db, task_set, by_id=False, bodies=True):
                for _, _, _, body in tasks:
                    column.index_of(decode_task(body or "").row)
                    if column.values != [None]:
                        return
    column.check()


def stop_causes(variants: Sequence[VariantReport]) -> list[str]:
    """A sentence for each fault that stopped variants."""
    stopped: dict[str, list[VariantReport]] = {}
    for variant in variants:
        if variant.stopped:
            stopped.setdefault(variant.stopped, []).append(variant)
    return [
        f"{listed([variant.alias for variant in own], ' and ') if len(own) < len(variants) else 'The run'} "
        f"stopped with {sum(variant.pending for variant in own):,} rollouts pending: {cause}"
        for cause, own in stopped.items()
    ]


def _training_notes(part: Part) -> Iterator[str]:
    counting = "Intervals count each task once, however often it was drawn; pass@k counts each draw."
    yield f"{MIXED_VERSIONS} {counting}"
    if files.get_meta(part.db, "first_sample"):  # set by the first pruning
        yield (
            "training.keep_batches has deleted earlier rollouts. Tokens and cost still count them; "
            "every other figure covers only those that are kept."
        )


def _token_records(parts: list[_Counts]) -> tuple[dict[str, int], list[str]]:
    events, affected = Counter[str](), Counter[str]()
    for part in parts:
        for counts, rollouts in part.token_events:
            events.update({event: count * rollouts for event, count in counts.items()})
            affected.update(dict.fromkeys(counts, rollouts))
    return {event: events[event] for event in _TOKEN_EVENTS}, [
        f"In {affected[event]:,} of the scored rollouts, {events[event]:,} {words}"
        for event, words in _TOKEN_EVENTS.items()
        if events[event]
    ]


def _tally(run: Run, columns: list[Column], plots: bool) -> dict[str, Tally]:
    tallies = {name: Tally(own, columns, on_demand=run.on_demand) for name, own in run.variants.items()}
    for index, part in enumerate(run.parts):
        players: dict[tuple[int, bool | None], list[StoredVariant]] = {}
        for variant in part.variants.values():
            players.setdefault((variant.task_set, variant.evaluations), []).append(variant)
        for (task_set, side), variants in players.items():
            for tasks in scan.task_pages(
                part.db, task_set, by_id=run.on_demand, bodies=bool(columns), evaluations=side
            ):
                rows = {no: decode_task(body).row for no, _, _, body in tasks if body}
                indexes = [{no: column.index_of(row) for no, row in rows.items()} for column in columns]
                scored, others = scan.rollouts_of(part.db, tasks, plots=plots, versions=run.on_demand)
                for variant in variants:
                    own = scored.get(variant.no), others.get(variant.no, [])
                    tallies[variant.name].add(index, tasks, indexes, *own)
    return tallies
