-- Add runs to each index in KEYS. ARGV has each run's id, start and retention.

for pair = 1, #KEYS, 2 do
  local started, expiring = KEYS[pair], KEYS[pair + 1]
  prune(started, expiring, 100 + #ARGV)
  local longest = 0
  for place = 1, #ARGV, 3 do
    local id, started_at, retention = ARGV[place], ARGV[place + 1], tonumber(ARGV[place + 2])
    redis.call('ZADD', started, started_at, id)
    redis.call('ZADD', expiring, now + retention, id)
    longest = math.max(longest, retention)
  end
  keep(started, longest)
  keep(expiring, longest)
end
