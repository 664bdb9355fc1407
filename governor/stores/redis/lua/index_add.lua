-- Add runs of one task. ARGV has each run's id, start and retention, and then its entry, start and cost.

prune(100 + #ARGV / 6)
local max_retention = 0
for i = 1, #ARGV, 6 do
  local id, started_at, retention, entry = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2]), ARGV[i + 3]
  local expires_at = now + retention
  redis.call('ZADD', STARTED, started_at, id)
  redis.call('ZADD', TASK_STARTED, started_at, id)
  redis.call('ZADD', TASK_EXPIRING, expires_at, id)
  if entry == '' then
    redis.call('ZADD', PENDING, expires_at, id)
    redis.call('ZADD', INDEXED, 'XX', expires_at, id)
  else
    put_entry(id, expires_at, entry, ARGV[i + 4], ARGV[i + 5])
    -- A pending run stays so, since it may have feedback that no entry has had.
    redis.call('ZADD', PENDING, 'XX', expires_at, id)
  end
  max_retention = math.max(max_retention, retention)
end
keep_keys(max_retention)
