"""Advisory locks, which keep writers apart.

A shared commit takes a thread's lock in shared mode, and the lock of the checkpoint that it builds on. To add to a
transcript, it takes the namespace's lock too. Any other write takes the thread's lock for itself.
Nobody waits inside the server: a writer that finds a lock taken tries again later.
"""

import xxhash

# The default, pglz, takes longer over a snapshot than all the rest of a turn.
USE_LZ4 = "set_config('default_toast_compression', 'lz4', true)"

TRY_THREAD = "SELECT pg_try_advisory_xact_lock($1::bigint), txid_current(), pg_postmaster_start_time()::text"

# A caller's transaction keeps its locks until it ends, and the server has room for only some thousands. A thread that
# began inside the transaction needs none, as nobody else can see it.
TRY_THREAD_IN_CALLERS_TRANSACTION = """SELECT CASE
    WHEN (SELECT age(xmin) FROM {checkpoints} WHERE thread_id = $2 ORDER BY checkpoint_ns, checkpoint_id LIMIT 1) > 0
    THEN pg_try_advisory_xact_lock($1::bigint) ELSE true END,
    current_setting('transaction_isolation') IN ('read committed', 'read uncommitted')"""
# An older snapshot still shows rows that have since been deleted, but cannot lock them.
LOCK_ROWS = "SELECT count(*) FROM (SELECT 1 FROM {checkpoints} WHERE thread_id = $1 FOR SHARE) rows"


def lock_id(*names: str) -> int:
    """It depends on names alone, so it is the same for every worker, before and after a restore."""
    return xxhash.xxh3_64_intdigest("\0".join(("delta-savers", *names)).encode()) >> 1
