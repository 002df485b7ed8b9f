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
INSERT INTO "images" VALUES('eaa4a94ea300e0d2c775968cbe42f0b5b51ceafdeb73d64e9efddf6d4e880865',1,X'89504E470D0A1A0A0000000D49484452000000010000000108000000003A7E9B550000000A49444154789C636000000002000148AFA4710000000049454E44AE426082');
CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value
) WITHOUT ROWID;
INSERT INTO "meta" VALUES('config',NULL);
INSERT INTO "meta" VALUES('created',1.79869778514353847497e+09);
INSERT INTO "meta" VALUES('max_failure_rate',0.05);
INSERT INTO "meta" VALUES('own_turn_limit_0',1);
INSERT INTO "meta" VALUES('prices:0',X'7B22706F6C696379223A6E756C6C2C226A7564676573223A7B7D7D');
INSERT INTO "meta" VALUES('provenance:0','{"task_files":[],"skipped_rows":null,"source_files":{"mk.py":"3a121c63eeadda1b34fae223cf37f576bc55d46f85b2ea2c15e55f664b6b31be","agent.py":"e053c03549f754dc6b2d1505b0bfe86df536856cb5b28603860ff95ab8e80fd5"},"code":{"policy":"fb7f4430eccd154e5c009f4170a4fb3f371ebea122f6b26db65ec71d768eab2e","environment":"d0ef3383b08a5e6cf3b09e41334bdd4dceb3843fe5499ea795ec936f184853f1"},"rules":{"numeric":4},"versions":["0.1.0"],"changes":[]}');
INSERT INTO "meta" VALUES('ran_since_regrade',1);
INSERT INTO "meta" VALUES('run_id','2ba2431adc514dc7');
INSERT INTO "meta" VALUES('shard',NULL);
INSERT INTO "meta" VALUES('simulated',0);
INSERT INTO "meta" VALUES('usage',X'7B2264656661756C74223A7B22706F6C696379223A7B2270726F6D70745F746F6B656E73223A362C22636F6D706C6574696F6E5F746F6B656E73223A332C226361636865645F746F6B656E73223A302C2263616368655F77726974655F746F6B656E73223A302C22726561736F6E696E675F746F6B656E73223A307D2C226A7564676573223A7B7D2C22726F6C6573223A7B7D7D7D');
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
INSERT INTO "rollouts" VALUES(1,0,0,1,0,'scored',1.0,NULL,'{"numeric":{"value":1.0}}',NULL,NULL,NULL,'done',3,6,3,NULL,4.6721924399935232941e-01,3.04155000776518136262e-04,2.04439630015258444473e-02,1.445759990019723773e-04,1.79869778563952875142e+09,'{"branch":1}',NULL);
CREATE TABLE sinks (
    name TEXT PRIMARY KEY,
    delivered INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE task_sets (
    no INTEGER PRIMARY KEY,
    fingerprint TEXT,                   -- of the file and the settings that it was last read with
    largest INTEGER NOT NULL DEFAULT 1  -- characters in its longest task
);
INSERT INTO "task_sets" VALUES(1,NULL,373);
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
INSERT INTO "tasks" VALUES(1,1,'af7a42b7e542',0,NULL,NULL,'{"id":"af7a42b7e542","messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"stored:image/png;sha256=eaa4a94ea300e0d2c775968cbe42f0b5b51ceafdeb73d64e9efddf6d4e880865;bytes=67"}},{"type":"text","text":"How many?"}]}],"answer":1,"row":{"prompt":"How many?","picture":"sha256:eaa4a94ea300e0d2c775968cbe42f0b5b51ceafdeb73d64e9efddf6d4e880865","answer":1}}');
CREATE TABLE trajectories (
    task INTEGER NOT NULL,
    variant INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    body BLOB NOT NULL,        -- see bodies.py
    UNIQUE (task, variant, sample)
);
INSERT INTO "trajectories" VALUES(1,0,0,X'7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A5B7B2274797065223A22696D6167655F75726C222C22696D6167655F75726C223A7B2275726C223A227461736B2D696D6167653A30227D7D2C7B2274797065223A2274657874222C2274657874223A22486F77206D616E793F227D5D7D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2231227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65222C226272616E63686573223A5B7B22706172656E74223A6E756C6C2C22736861726564223A302C226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A2241736964653A2037227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2231227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C22746F6F6C73223A6E756C6C7D5D2C22726F6C65223A22617373697374616E74222C226F7468657273223A7B2275736572223A7B226D65737361676573223A5B7B22726F6C65223A2275736572222C22636F6E74656E74223A2253617920352E227D2C7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2231227D5D2C227475726E73223A5B7B226D657373616765223A312C2270726F6D70745F746F6B656E73223A322C22636F6D706C6574696F6E5F746F6B656E73223A317D5D2C2273746F705F726561736F6E223A22646F6E65222C22726F6C65223A2275736572222C22747261696E6564223A66616C73657D7D7D0081A77265636F7264739288A5706C61636501A673686172656400AA70726F6D70745F696473C4080100000002000000AC726573706F6E73655F696473C40403000000A46D61736BC40101A86C6F6770726F6273C408000000000000D0BFA57370616E739193000001A573706C6974C288A5706C61636500A673686172656401AA70726F6D70745F696473C40406000000AC726573706F6E73655F696473C40403000000A46D61736BC40101A86C6F6770726F6273C408000000000000D0BFA57370616E739193010001A573706C6974C2');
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
INSERT INTO "variants" VALUES(0,'default','default','{"policy":{"type":"python","target":"pol"},"roles":{"assistant":{"place":1,"train":true},"user":{"place":2,"train":false}},"environment":{"type":"agent","target":"solve"},"max_turns":50,"graders":{"numeric":{"type":"numeric"}},"on_group_failure":"keep"}','407b7c1d2d23458560ae40ee033082f2b0ccba8e7af5ec181267a0776df0f74c','{}',1,1,1,1,NULL,NULL,NULL,1.0,NULL,NULL,0,0);
CREATE INDEX tasks_by_set ON tasks (task_set);
CREATE INDEX draws_owed ON draws (task) WHERE again;
CREATE INDEX draws_by_request ON draws (request);
CREATE INDEX outbox_by_sink ON outbox (sink, dead, no);
CREATE INDEX images_submitted ON images (sha256) WHERE NOT planned;
CREATE INDEX group_results_by_task ON group_results (variant, task);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasks',1);
COMMIT;
