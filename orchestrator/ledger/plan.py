"""Writes a job's plan into the ledger, or checks it against the plan that is there.

Every task is read and checked before any rollout starts. A run can grow and be corrected. Whatever else
would mix results of different experiments is refused, with the difference named, and nothing is changed.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.config.job import JobConfig
from orchestrator.config.load import Variant
from orchestrator.errors import ConfigError
from orchestrator.ledger import edits, outbox, provenance, spending, task_sets, totals
from orchestrator.ledger.connection import Connection, scalar
from orchestrator.ledger.corrections import Corrections
from orchestrator.ledger.differences import UNDO_OR_START_ANEW, differences
from orchestrator.ledger.files import get_meta, planning_transaction, set_meta
from orchestrator.ledger.records import FINAL
from orchestrator.ledger.redo import Consent, Redo
from orchestrator.ledger.task_files import Reading
from orchestrator.ledger.totals import StoredVariant
from orchestrator.util import codec, plugins
from orchestrator.util.secrets import Secrets


class Planned(NamedTuple):
    no: int
    name: str


def prepare(
    db: Connection,
    variants: Sequence[Variant],
    secrets: Secrets,
    config_path: Path | None,
    abandoned: Callable[[], bool],
    consent: Consent | None = None,
) -> list[Planned]:
    """Returns the ledger's number and name for each variant."""
    job, consent, code = variants[0].job, consent or Consent(), edits.CodeReader()

    def text(value: Any) -> str:
        return secrets.mask_json(codec.dumps(value)).decode()

    with planning_transaction(db):
        _forget_what_never_ran(db)
        _check_shard(db, job)
        stored = _match(db, variants, text)
        redo = Redo(db)  # before any new sink is registered
        outbox.register(db, [sink.label for sink in job.feedback])
        present = {match.no for match in stored if match}

        def correct(task_set: int, jobs: Sequence[JobConfig], files: str) -> None:
            Corrections(db, task_set, jobs, code, present).resume(redo, consent, files)

        sources, readings = _fill_sets(db, variants, stored, abandoned, correct, consent)
        for variant, match in zip(variants, stored, strict=True):
            if match is not None:
                graders = codec.loads(text(variant.job.grading_identity()))
                edits.resume(db, match, graders, code.read(variant.job), redo, consent)
        consent.check()
        db.execute("UPDATE variants SET ended = 'removed', last_task = NULL")
        planned = [_save(db, *entry, text) for entry in zip(variants, stored, sources, strict=True)]
        for variant, (no, _), source in zip(variants, planned, sources, strict=True):
            edits.record(db, no, code.read(variant.job))
            provenance.update(
                db, no, task_files=readings[source].files, skipped_rows=readings[source].skipped
            )
        count_planned(db)
        set_meta(
            db,
            config=config_path and bytes(config_path.absolute()),
            max_failure_rate=job.max_failure_rate,
            ran_since_regrade=True,
            simulated=any(variant.job.policy.simulated for variant in variants),
        )
    return planned


def count_planned(db: Connection, variant: int | None = None) -> None:
    db.execute(
        f"""UPDATE variants SET planned = CASE
                WHEN ended = 'removed' THEN (
                    SELECT count(*) FROM rollouts WHERE variant = variants.no AND status IN {FINAL})
                WHEN task_set != source THEN (
                    SELECT total(size) FROM tasks WHERE task_set = variants.task_set)
                ELSE samples * (SELECT count(*) FROM tasks
                                WHERE task_set = variants.task_set AND no <= coalesce(last_task, no)) END
            WHERE no = coalesce(?, no)""",
        (variant,),
    )


def _forget_what_never_ran(db: Connection) -> None:
    """A variant that stopped before its first result, on a wrong model name say, is free to change."""
    db.execute(
        """DELETE FROM variants WHERE NOT EXISTS (SELECT 1 FROM rollouts WHERE variant = variants.no)
           AND NOT EXISTS (SELECT 1 FROM draws WHERE variant = variants.no)"""
    )
    provenance.forget_deleted_variants(db)
    unused = "NOT IN (SELECT source FROM variants UNION SELECT task_set FROM variants)"
    db.execute(f"DELETE FROM tasks WHERE task_set IN (SELECT no FROM task_sets WHERE no {unused})")
    db.execute(f"DELETE FROM task_sets WHERE no {unused}")
    if not scalar(db, "SELECT 1 FROM variants"):
        db.execute("DELETE FROM meta WHERE key IN ('shard', 'on_demand', 'cursor')")


def _check_shard(db: Connection, job: JobConfig) -> None:
    shard = job.shard and f"{job.shard[0] or job.shard[1]}/{job.shard[1]}"
    if scalar(db, "SELECT 1 FROM variants") and (old := get_meta(db, "shard")) != shard:
        change = f"shard was {old or 'unset'} and is now {shard or 'unset'}"
        raise ConfigError(f"{change}. Give each its own --out.")
    set_meta(db, shard=shard)


def _match(
    db: Connection, variants: Sequence[Variant], text: Callable[[Any], str]
) -> list[StoredVariant | None]:
    """By name; failing that by settings, since a new axis in the sweep renames every variant."""
    unmatched = totals.variants(db)
    matches: list[StoredVariant | None] = [None] * len(variants)
    wanted = [{"alias": name, "name": name, "likeness": _likeness(job)} for name, _, job in variants]
    # A name such as `system=#1` gives only a place in a list, which may have been reordered.
    placed = [index for index, variant in enumerate(variants) if "=#" in variant.name]
    rounds = [(placed, ["alias", "likeness"]), (placed, ["likeness"])]
    rounds += [(list(range(len(variants))), [field]) for field in ("alias", "name", "likeness")]
    for indexes, fields in rounds:
        for index in indexes:
            alike = (own for own in unmatched if all(getattr(own, f) == wanted[index][f] for f in fields))
            if matches[index] is None and (match := next(alike, None)):
                matches[index] = unmatched.pop(unmatched.index(match))
    # Settings may still be corrected if no episode was played to its end under them.
    played = "SELECT 1 FROM rollouts WHERE variant = ? AND stop_reason IS NOT NULL"
    for (name, _, job), match in zip(variants, matches, strict=True):
        if match is not None and scalar(db, "SELECT 1 FROM rollouts WHERE variant = ?", (match.no,)):
            # An earlier release may have stored a URL's token, which is now masked.
            match.identity = codec.loads(text(match.identity))
            is_fixed = scalar(db, played, (match.no,))
            identity = codec.loads(text(job.identity())) if is_fixed else match.identity
            _refuse_changes(match, job, identity, "this run" if len(variants) == 1 else f"the variant {name}")
    return matches


def _likeness(job: JobConfig) -> str:
    """A hash to recognise a renamed variant by. It covers URLs and limits, which alone may differ."""
    parts = (job.policy, job.environment, *job.all_graders, *job.role_policies.values())
    settings = [
        job.identity(),
        [part.model_dump(include=set(part.operational), exclude_defaults=True) for part in parts],
        job.tasks.model_dump(exclude={"path"}, exclude_defaults=True),
        [job.tasks.path and str(job.tasks.path), job.rollouts_per_task, job.pass_threshold, job.precision],
        [job.rollout_timeout_s, job.rollout_attempts],
    ]
    return hashlib.sha256(msgspec.json.encode(codec.loads(codec.dumps(settings)), order="sorted")).hexdigest()


def _refuse_changes(stored: StoredVariant, job: JobConfig, identity: Any, subject: str) -> None:
    changes = list(differences(stored.identity, identity))
    if job.rollouts_per_task < stored.samples:
        changes.append(
            f"rollouts_per_task was {stored.samples} and is now {job.rollouts_per_task}; it can only grow"
        )
    if not all(change.startswith(tuple(job.grading_identity())) for change in changes):  # those can be redone
        listed = "\n  ".join([f"{subject} has other settings:", *changes])
        raise ConfigError(f"{listed}\n{UNDO_OR_START_ANEW}")


def _fill_sets(
    db: Connection,
    variants: Sequence[Variant],
    stored: Sequence[StoredVariant | None],
    abandoned: Callable[[], bool],
    correct: Callable[[int, Sequence[JobConfig], str], None],
    consent: Consent,
) -> tuple[list[int], dict[int, Reading]]:
    """Variants with the same `tasks` section share one set. Returns each one's set, and each set's files."""
    sections = [variant.job.tasks.read_key for variant in variants]
    usual = {section: match.source for section, match in zip(sections, stored, strict=True) if match}
    sources: list[int] = []
    readers: dict[tuple[int, object], list[JobConfig]] = {}
    for variant, section, match in zip(variants, sections, stored, strict=True):
        if section not in usual:
            usual[section] = task_sets.new_set(db)
        sources.append(match.source if match else usual[section])
        readers.setdefault((sources[-1], section), []).append(variant.job)
    for source in set(sources):
        if sum(source == own for own, _ in readers) > 1:
            names = [variant.name for variant, own in zip(variants, sources, strict=True) if own == source]
            raise ConfigError(
                f"the variants {', '.join(names[:5])} share their tasks, so `tasks` must change for all "
                "alike. For other tasks, add a variant."
            )
    return sources, {
        no: task_sets.fill(db, no, jobs, abandoned, functools.partial(correct, no, jobs), consent.tell)
        for (no, _), jobs in readers.items()
    }


def _save(
    db: Connection, variant: Variant, stored: StoredVariant | None, source: int, text: Callable[[Any], str]
) -> Planned:
    job, prices = variant.job, variant.job.variant_prices
    settings = {key: plugins.name_of(v) if callable(v) else v for key, v in variant.settings.items()}
    values = {
        "alias": variant.name,
        "identity": text(job.identity()),
        "likeness": _likeness(job),
        "settings": text({key: _showable(value) for key, value in settings.items()}),
        "samples": job.rollouts_per_task,
        "ended": None,
        "precision": job.precision,
        "pass_threshold": job.pass_threshold,
        "prompt_price": prices.policy and prices.policy.prompt,
        "completion_price": prices.policy and prices.policy.completion,
    }
    if stored is not None:
        changes = ", ".join(f"{column} = :{column}" for column in values)
        db.execute(f"UPDATE variants SET {changes} WHERE no = :no", values | {"no": stored.no})
        spending.save_prices(db, stored.no, prices, job.judge_models + job.role_models)
        return Planned(stored.no, stored.name)
    no = scalar(db, "SELECT coalesce(max(no), -1) + 1 FROM variants")
    taken = {name for (name,) in db.execute("SELECT name FROM variants")}
    names = itertools.chain([variant.name], (f"{variant.name}.{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    values |= {"no": no, "name": name, "planned": 0}
    values |= {"source": source, "task_set": task_sets.new_set(db) if get_meta(db, "on_demand") else source}
    db.execute(f"INSERT INTO variants ({', '.join(values)}) VALUES (:{', :'.join(values)})", values)
    spending.save_prices(db, no, prices, job.judge_models + job.role_models)
    return Planned(no, name)


def _showable(value: Any) -> Any:
    """Settings are shown in reports, and the query of a URL often holds a token."""
    if isinstance(value, dict):
        return {key: _showable(item) for key, item in value.items() if key != "rows"}
    if isinstance(value, list | tuple):
        return [_showable(item) for item in value]
    is_url = isinstance(value, str) and value.startswith(("http://", "https://", "ws://", "wss://"))
    return value.partition("?")[0] if is_url else str(value) if isinstance(value, Path) else value
