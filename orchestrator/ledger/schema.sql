-- The plan is implicit: every task, times every variant, times its samples. A rollout gets a row when
-- it first has something to store, so planning a million rollouts writes nothing.

CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value
) WITHOUT ROWID;

CREATE TABLE variants (
    no INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    identity TEXT NOT NULL,  -- JSON: the settings that results depend on
    samples INTEGER NOT NULL
);

CREATE TABLE tasks (
    no INTEGER PRIMARY KEY,  -- from 1 without gaps, in the order they run
    id TEXT NOT NULL UNIQUE,
    body TEXT NOT NULL       -- JSON
);

CREATE TABLE rollouts (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    attempt INTEGER NOT NULL,  -- a result is accepted only from the current attempt
    quiet INTEGER NOT NULL,    -- 1 in a regrade whose scores are not to be sent
    status TEXT NOT NULL CHECK (status IN ('pending', 'played', 'graded', 'scored', 'failed', 'cancelled')),
    reward REAL CHECK ((reward IS NOT NULL) = (status = 'scored')),
    turn_rewards TEXT,         -- JSON
    scores TEXT,               -- JSON, by grader
    stage TEXT,
    kind TEXT,
    message TEXT,
    stop_reason TEXT,          -- null unless the episode was played to its end
    turns INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    seconds REAL NOT NULL,
    finished REAL NOT NULL,    -- Unix time
    PRIMARY KEY (task, variant, sample)
) WITHOUT ROWID;

-- Apart from rollouts, so that a report does not read them.
CREATE TABLE trajectories (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    body BLOB NOT NULL,        -- JSON
    UNIQUE (task, variant, sample)
);

-- The scores that each regrade replaced.
CREATE TABLE earlier (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    round INTEGER NOT NULL,
    reward REAL,
    scores TEXT,
    stage TEXT,
    kind TEXT,
    message TEXT,
    PRIMARY KEY (task, variant, sample, round)
) WITHOUT ROWID;

CREATE TABLE sinks (
    name TEXT PRIMARY KEY,
    delivered INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- One row holds all the calls that a sink is owed for one rollout, which is what keeps them in order.
-- It is deleted when the last is delivered.
CREATE TABLE outbox (
    no INTEGER PRIMARY KEY AUTOINCREMENT,
    sink TEXT NOT NULL,
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    status TEXT NOT NULL,
    reward TEXT NOT NULL,  -- as text, because SQLite's JSON functions round a REAL
    turn_rewards TEXT,
    calls INTEGER NOT NULL,
    created REAL NOT NULL,
    sent INTEGER NOT NULL DEFAULT 0,
    tries INTEGER NOT NULL DEFAULT 0,
    due REAL NOT NULL DEFAULT 0,
    dead INTEGER NOT NULL DEFAULT 0,
    error TEXT
);

CREATE INDEX outbox_by_sink ON outbox (sink, dead, no);
