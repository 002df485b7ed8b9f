PRAGMA application_id = 1380928588;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE draws (
    task INTEGER PRIMARY KEY,
    variant INTEGER NOT NULL,
    quiet INTEGER NOT NULL,  -- 1 if it owes no feedback
    request INTEGER,         -- null while it waits to be put in a batch
    dropped TEXT,            -- why it is in no batch
    again INTEGER NOT NULL   -- 1 while its task waits to be drawn anew
);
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
CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value
) WITHOUT ROWID;
INSERT INTO "meta" VALUES('config',NULL);
INSERT INTO "meta" VALUES('created',1.79819722912447476389e+09);
INSERT INTO "meta" VALUES('max_failure_rate',1.0);
INSERT INTO "meta" VALUES('run_id','57b39ab0f38c41ee');
INSERT INTO "meta" VALUES('shard',NULL);
INSERT INTO "meta" VALUES('simulated',0);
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
INSERT INTO "outbox" VALUES(1,'receiver',1,0,0,1,'scored','1.0',NULL,2,1.79819722914835023884e+09,0,1,0.0,1,'no');
INSERT INTO "outbox" VALUES(2,'receiver',1,1,0,1,'scored','2.0',NULL,2,1.7981972291505763531e+09,0,1,0.0,1,'no');
INSERT INTO "outbox" VALUES(3,'receiver',2,0,0,1,'scored','1.0',NULL,2,1.7981972291505763531e+09,0,1,0.0,1,'no');
INSERT INTO "outbox" VALUES(4,'receiver',2,1,0,1,'scored','2.0',NULL,2,1.7981972291505763531e+09,0,1,0.0,1,'no');
INSERT INTO "outbox" VALUES(5,'receiver',3,0,0,1,'failed','None',NULL,1,1.7981972291505763531e+09,0,1,0.0,1,'no');
INSERT INTO "outbox" VALUES(6,'receiver',3,1,0,1,'failed','None',NULL,1,1.7981972291505763531e+09,0,1,0.0,1,'no');
CREATE TABLE requests (
    no INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    digest TEXT NOT NULL,
    version INTEGER,
    short TEXT,
    answered INTEGER NOT NULL DEFAULT 0  -- 1 once its result was handed out
);
CREATE TABLE rollouts (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    attempt INTEGER NOT NULL,  -- a result is accepted only from the current attempt
    quiet INTEGER NOT NULL,    -- 1 if it owes no feedback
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
    finished REAL NOT NULL,    -- Unix time
    PRIMARY KEY (task, variant, sample)
) WITHOUT ROWID;
INSERT INTO "rollouts" VALUES(1,0,0,1,0,'scored',1.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,NULL,8.51987999340053647756e-04,4.71825000204262323677e-04,0.0,1.13713998871389776468e-04,1.79819722914477610588e+09);
INSERT INTO "rollouts" VALUES(1,1,0,1,0,'scored',2.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,NULL,1.89906000741757452487e-04,6.62640013615600764751e-05,0.0,8.19630004116334e-05,1.79819722914679527283e+09);
INSERT INTO "rollouts" VALUES(2,0,0,1,0,'scored',1.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,NULL,1.65599998581456020474e-04,4.88419991597766056656e-05,0.0,5.56839986529666930437e-05,1.79819722914691328997e+09);
INSERT INTO "rollouts" VALUES(2,1,0,1,0,'scored',2.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',1,2,1,NULL,1.62595999427139759063e-04,5.27090014657005667686e-05,0.0,5.31500008946750313043e-05,1.79819722914701390263e+09);
INSERT INTO "rollouts" VALUES(3,0,0,1,0,'failed',NULL,NULL,NULL,'policy','refused','no',NULL,0,0,0,NULL,4.94247000460745766758e-04,5.36410007043741643428e-05,0.0,0.0,1.79819722914708733556e+09);
INSERT INTO "rollouts" VALUES(3,1,0,1,0,'failed',NULL,NULL,NULL,'policy','refused','no',NULL,0,0,0,NULL,8.30627999675925821065e-04,4.32910001109121367335e-05,0.0,0.0,1.79819722914755153659e+09);
CREATE TABLE sinks (
    name TEXT PRIMARY KEY,
    delivered INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
INSERT INTO "sinks" VALUES('receiver',0);
CREATE TABLE task_sets (
    no INTEGER PRIMARY KEY,
    fingerprint TEXT,                   -- of the file and the settings that it was last read with
    largest INTEGER NOT NULL DEFAULT 1  -- characters in its longest task
);
INSERT INTO "task_sets" VALUES(1,NULL,133);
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
INSERT INTO "tasks" VALUES(3,1,'t2',0,NULL,NULL,'{"id":"t2","messages":[{"role":"user","content":"What is 2 + 1?"}],"answer":3,"row":{"id":"t2","prompt":"What is 2 + 1?","answer":3}}');
CREATE TABLE trajectories (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    body BLOB NOT NULL,        -- see bodies.py
    UNIQUE (task, variant, sample)
);
INSERT INTO "trajectories" VALUES(1,0,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732030202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2231227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D009185AA70726F6D70745F696473920102AC726573706F6E73655F6964739103A46D61736B9101A86C6F6770726F627391CBBFD0000000000000A57370616E739193000001');
INSERT INTO "trajectories" VALUES(1,1,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732030202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2231227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D009185AA70726F6D70745F696473920102AC726573706F6E73655F6964739103A46D61736B9101A86C6F6770726F627391CBBFD0000000000000A57370616E739193000001');
INSERT INTO "trajectories" VALUES(2,0,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732031202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2232227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D009185AA70726F6D70745F696473920102AC726573706F6E73655F6964739103A46D61736B9101A86C6F6770726F627391CBBFD0000000000000A57370616E739193000001');
INSERT INTO "trajectories" VALUES(2,1,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732031202B20313F227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2232227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65227D009185AA70726F6D70745F696473920102AC726573706F6E73655F6964739103A46D61736B9101A86C6F6770726F627391CBBFD0000000000000A57370616E739193000001');
INSERT INTO "trajectories" VALUES(3,0,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732032202B20313F227D5D2C227475726E73223A5B5D2C2273746F705F726561736F6E223A6E756C6C7D');
INSERT INTO "trajectories" VALUES(3,1,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A22576861742069732032202B20313F227D5D2C227475726E73223A5B5D2C2273746F705F726561736F6E223A6E756C6C7D');
CREATE TABLE variants (
    no INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,  -- in its rollouts' ids, so it never changes
    alias TEXT NOT NULL,        -- what the config last called it
    identity TEXT NOT NULL,     -- JSON: the settings that results depend on
    likeness TEXT NOT NULL,     -- a hash of all its settings, to know it again under another name
    settings TEXT NOT NULL,     -- JSON: what the sweep set for it
    samples INTEGER NOT NULL,
    source INTEGER NOT NULL,    -- the set that the config names
    task_set INTEGER NOT NULL,  -- the set that it plays: `source`, or on demand its own set of draws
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
INSERT INTO "variants" VALUES(0,'weight=1','weight=1','{"policy":{"type":"python","target":"model"},"environment":{"type":"chat"},"max_turns":50,"graders":{"numeric":{"type":"numeric"}},"on_group_failure":"keep"}','d0adc53780b7da120d89d5284ebf96892e08a84d985393bba5ca9cb6ca355051','{"graders.0.weight":1}',1,1,1,3,NULL,NULL,NULL,1.0,NULL,NULL,0,0);
INSERT INTO "variants" VALUES(1,'weight=2','weight=2','{"policy":{"type":"python","target":"model"},"environment":{"type":"chat"},"max_turns":50,"graders":{"numeric":{"type":"numeric","weight":2.0}},"on_group_failure":"keep"}','6f51717d8c098987499e46d11f400069e2ab001464fc33730f0867563fcd0223','{"graders.0.weight":2}',1,1,1,3,NULL,NULL,NULL,1.0,NULL,NULL,0,0);
CREATE INDEX tasks_by_set ON tasks (task_set);
CREATE INDEX draws_owed ON draws (task) WHERE again;
CREATE INDEX draws_by_request ON draws (request);
CREATE INDEX outbox_by_sink ON outbox (sink, dead, no);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasks',3);
INSERT INTO "sqlite_sequence" VALUES('outbox',6);
COMMIT;
