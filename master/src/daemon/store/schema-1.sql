CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

CREATE TABLE keys (
    fingerprint TEXT PRIMARY KEY,
    node TEXT NOT NULL,
    state TEXT NOT NULL,
    instance TEXT,
    source TEXT NOT NULL,
    first_seen INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX one_accepted_key_for_a_node ON keys (node) WHERE state = 'accepted';
CREATE INDEX keys_by_state ON keys (state, source);
CREATE INDEX keys_by_instance ON keys (instance);

CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    address TEXT,
    facts TEXT,
    -- The revision that is approved for the node, and whether it has yet to be applied there.
    revision TEXT REFERENCES revisions,
    owed INTEGER NOT NULL DEFAULT 0,
    -- The IDs in its last whole catalog.
    resources TEXT,
    health TEXT
) STRICT;

CREATE TABLE revisions (hash TEXT PRIMARY KEY, created INTEGER NOT NULL, manifest TEXT NOT NULL) STRICT;

-- The last revision that succeeded on all of a pool.
CREATE TABLE pools (name TEXT PRIMARY KEY, revision TEXT NOT NULL REFERENCES revisions) STRICT;

CREATE TABLE intents (at INTEGER NOT NULL, steps TEXT NOT NULL) STRICT;

CREATE TABLE launches (
    id TEXT PRIMARY KEY,
    token_hash TEXT NOT NULL UNIQUE,
    created INTEGER NOT NULL,
    -- Kept until the provider's answer is recorded.
    request TEXT
) STRICT;

CREATE TABLE instances (
    id TEXT PRIMARY KEY,
    recorded INTEGER NOT NULL,
    -- The one key that its launch token has let in.
    enrolled_key TEXT,
    instance TEXT NOT NULL
) STRICT;

CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    started INTEGER NOT NULL,
    operator TEXT NOT NULL,
    command TEXT NOT NULL
) STRICT;

CREATE TABLE results (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    node TEXT NOT NULL,
    result TEXT NOT NULL,
    PRIMARY KEY (job, node)
) STRICT;
