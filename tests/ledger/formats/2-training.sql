PRAGMA application_id = 1380928588;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE batch_states (
    request INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    version INTEGER NOT NULL,
    cursor BLOB,
    unused TEXT NOT NULL  -- JSON: [variant, task] for each task that was drawn and is in no batch yet
);
INSERT INTO "batch_states" VALUES(1,'step:0.0',0,X'7B2264656661756C74223A7B2265706F6368223A302C2273697A65223A322C22706F736974696F6E223A312C22637265646974223A302E307D7D','[]');
CREATE TABLE downloads (
    url BLOB PRIMARY KEY,    -- its SHA-256, since a URL may hold a token
    reference TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE draws (
    task INTEGER PRIMARY KEY,  -- the copy
    variant INTEGER NOT NULL,
    quiet INTEGER NOT NULL,    -- 1 for an evaluation: no feedback is ever sent for its rollouts
    request INTEGER,           -- null while it waits to be put in a batch
    dropped TEXT,              -- why it is in no batch
    again INTEGER NOT NULL     -- 1 if it was dropped, and its task is still to be drawn again
);
INSERT INTO "draws" VALUES(3,0,0,1,NULL,0);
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
CREATE TABLE group_results (
    request INTEGER NOT NULL,
    draw INTEGER NOT NULL,
    version INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    task INTEGER NOT NULL,  -- the original, not the copy
    result BLOB NOT NULL,   -- JSON: the rewards, and the scores by grader
    PRIMARY KEY (request, draw)
) WITHOUT ROWID;
CREATE TABLE images (
    sha256 TEXT NOT NULL UNIQUE,
    planned INTEGER NOT NULL,  -- 0 if only submitted tasks or episodes have it, so that it is pruned with them
    data BLOB NOT NULL
);
CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value
) WITHOUT ROWID;
INSERT INTO "meta" VALUES('config',NULL);
INSERT INTO "meta" VALUES('created',1.7986977850402488708e+09);
INSERT INTO "meta" VALUES('cursor',X'7B2264656661756C74223A7B2265706F6368223A302C2273697A65223A322C22706F736974696F6E223A312C22637265646974223A302E307D7D');
INSERT INTO "meta" VALUES('first_step','step:0.0');
INSERT INTO "meta" VALUES('max_failure_rate',0.05);
INSERT INTO "meta" VALUES('on_demand',1);
INSERT INTO "meta" VALUES('prices:0',X'7B22706F6C696379223A6E756C6C2C226A7564676573223A7B7D7D');
INSERT INTO "meta" VALUES('provenance:0','{"task_files":[],"skipped_rows":null,"source_files":{"test_formats.py":"acacee691a009616c7d54ad30dc49d92fdc98c62fbc17a096a80f94bb76cd882"},"code":{"policy":"16b93e556296503c664c6be4429ac2e31dd55fc0ca077b869ecf4bb112411370"},"rules":{"numeric":4},"versions":["0.1.0"],"changes":[]}');
INSERT INTO "meta" VALUES('ran_since_regrade',1);
INSERT INTO "meta" VALUES('run_id','03834149c66b496a');
INSERT INTO "meta" VALUES('shard',NULL);
INSERT INTO "meta" VALUES('simulated',0);
INSERT INTO "meta" VALUES('training_ended',0);
INSERT INTO "meta" VALUES('usage',X'7B2264656661756C74223A7B22706F6C696379223A7B2270726F6D70745F746F6B656E73223A342C22636F6D706C6574696F6E5F746F6B656E73223A322C226361636865645F746F6B656E73223A302C2263616368655F77726974655F746F6B656E73223A302C22726561736F6E696E675F746F6B656E73223A307D2C226A7564676573223A7B7D2C22726F6C6573223A7B7D7D7D');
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
CREATE TABLE requests (
    no INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    digest TEXT NOT NULL,
    version INTEGER,
    short TEXT,
    answered INTEGER NOT NULL DEFAULT 0  -- 1 once its result was handed out
);
INSERT INTO "requests" VALUES(1,'step:0.0','1 groups at policy_version 0',0,NULL,1);
CREATE TABLE rollouts (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    attempt INTEGER NOT NULL,  -- a result is accepted only from the current attempt
    quiet INTEGER NOT NULL,    -- 1 if no feedback is sent for it: an evaluation, or a regrade without feedback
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
    version INTEGER,           -- the oldest policy version that took part
    seconds REAL NOT NULL,     -- of playing: the next two, and waiting for limits and sessions
    policy_s REAL NOT NULL,
    environment_s REAL NOT NULL,
    grading_s REAL NOT NULL,
    finished REAL NOT NULL, token_events TEXT, judge_tokens TEXT,    -- Unix time
    PRIMARY KEY (task, variant, sample)
) WITHOUT ROWID;
INSERT INTO "rollouts" VALUES(3,0,0,1,0,'scored',1.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,0,4.53407001259620301425e-04,6.88429990987060591578e-05,0.0,9.89580003079027e-05,1.79869778505627965926e+09,NULL,NULL);
INSERT INTO "rollouts" VALUES(3,0,1,1,0,'scored',1.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,0,5.36710998858325183391e-04,5.10669997311197221279e-05,0.0,3.13769996864721179008e-05,1798697785.05639,NULL,NULL);
CREATE TABLE sinks (
    name TEXT PRIMARY KEY,
    delivered INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE task_sets (
    no INTEGER PRIMARY KEY,
    fingerprint TEXT,                   -- of the file and the settings that it was last read with
    largest INTEGER NOT NULL DEFAULT 1  -- characters in its longest task
);
INSERT INTO "task_sets" VALUES(1,NULL,133);
INSERT INTO "task_sets" VALUES(2,NULL,133);
CREATE TABLE tasks (
    no INTEGER PRIMARY KEY AUTOINCREMENT,  -- in the order they run; never reused, as feedback keys hold it
    task_set INTEGER NOT NULL,
    id TEXT NOT NULL,
    first INTEGER NOT NULL DEFAULT 0,      -- its first sample: above 0 when a task is drawn again
    size INTEGER,                          -- its number of samples, if not the variant's
    context TEXT,                          -- JSON, for its feedback
    body TEXT NOT NULL,                    -- JSON
    UNIQUE (task_set, id, first)
);
INSERT INTO "tasks" VALUES(1,1,'t0',0,NULL,NULL,'{"id":"t0","messages":[{"role":"user","content":"What is 0 + 1?"}],"answer":1,"row":{"id":"t0","prompt":"What is 0 + 1?","answer":1}}');
INSERT INTO "tasks" VALUES(2,1,'t1',0,NULL,NULL,'{"id":"t1","messages":[{"role":"user","content":"What is 1 + 1?"}],"answer":2,"row":{"id":"t1","prompt":"What is 1 + 1?","answer":2}}');
INSERT INTO "tasks" VALUES(3,2,'t1',0,2,NULL,'{"id":"t1","messages":[{"role":"user","content":"What is 1 + 1?"}],"answer":2,"row":{"id":"t1","prompt":"What is 1 + 1?","answer":2}}');
CREATE TABLE trajectories (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    body BLOB NOT NULL,        -- see bodies.py
    UNIQUE (task, variant, sample)
);
INSERT INTO "trajectories" VALUES(3,0,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732031202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2232227D5D2C227475726E73223A5B7B226D657373616765223A312C22706F6C6963795F76657273696F6E223A302C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D0081A77265636F7264739188A5706C61636500A673686172656400AA70726F6D70745F696473C4080100000002000000AC726573706F6E73655F696473C40403000000A46D61736BC40101A86C6F6770726F6273C408000000000000D0BFA57370616E739193000001A573706C6974C2');
INSERT INTO "trajectories" VALUES(3,0,1,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732031202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2232227D5D2C227475726E73223A5B7B226D657373616765223A312C22706F6C6963795F76657273696F6E223A302C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D0081A77265636F7264739188A5706C61636500A673686172656400AA70726F6D70745F696473C4080100000002000000AC726573706F6E73655F696473C40403000000A46D61736BC40101A86C6F6770726F6273C408000000000000D0BFA57370616E739193000001A573706C6974C2');
CREATE TABLE variants (
    no INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,  -- in its rollouts' ids, so it never changes
    alias TEXT NOT NULL,        -- what the config last called it
    identity TEXT NOT NULL,     -- JSON: the settings that results depend on
    likeness TEXT NOT NULL,     -- a hash of all its settings, to know it again under another name
    settings TEXT NOT NULL,     -- JSON: what the sweep set for it
    samples INTEGER NOT NULL,
    source INTEGER NOT NULL,    -- the set that the config names
    task_set INTEGER NOT NULL,  -- the set that it plays: `source`, or on demand its own set of copies (see `draws`)
    planned INTEGER NOT NULL,   -- rollouts
    ended TEXT,                 -- why its plan was cut short: 'precision' or 'removed'
    last_task INTEGER,          -- where 'precision' cut it
    precision REAL,
    pass_threshold REAL NOT NULL,
    prompt_price REAL,          -- of a million tokens
    completion_price REAL,
    gone_prompt_tokens INTEGER NOT NULL DEFAULT 0,  -- of rollouts that were pruned or played again
    gone_completion_tokens INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "variants" VALUES(0,'default','default','{"policy":{"type":"python","target":"model"},"environment":{"type":"chat"},"max_turns":50,"graders":{"numeric":{"type":"numeric"}},"on_group_failure":"keep"}','0267fbaa158948eb9fcef849b4fefb2d4883d29f2d1bcbb7b753931e3a61223c','{}',2,1,2,2,NULL,NULL,NULL,1.0,NULL,NULL,0,0);
CREATE INDEX tasks_by_set ON tasks (task_set);
CREATE INDEX draws_owed ON draws (task) WHERE again;
CREATE INDEX draws_by_request ON draws (request);
CREATE INDEX outbox_by_sink ON outbox (sink, dead, no);
CREATE INDEX images_submitted ON images (sha256) WHERE NOT planned;
CREATE INDEX group_results_by_task ON group_results (variant, task);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasks',3);
INSERT INTO "sqlite_sequence" VALUES('requests',1);
COMMIT;
