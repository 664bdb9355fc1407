-- Add runs to each index in KEYS. ARGV has each run's id, start and retention.

for pair = 1, #KEYS, 2 do
  local started, expiring = KEYS[pair], KEYS[pair + 1]
  prune(started, expiring, 100 + #ARGV)
  local max_retention = 0
  for i = 1, #ARGV, 3 do
    local id, started_at, retention = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2])
    redis.call('ZADD', started, started_at, id)
    redis.call('ZADD', expiring, now + retention, id)
    max_retention = math.max(max_retention, retention)
  end
  extend_ttl(started, max_retention)
  extend_ttl(expiring, max_retention)
end
