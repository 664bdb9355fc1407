-- Reserve the next turn under a rate limit. Returns the seconds until it.

local TURNS = KEYS[1] -- sorted set: turns, by their scheduled time
local id, calls, period, max_wait = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local retention = math.max(period, tonumber(ARGV[1]))

redis.call('ZREMRANGEBYSCORE', TURNS, '-inf', now - retention)

local wait
local reserved = redis.call('ZSCORE', TURNS, id)
if reserved then
  wait = math.max(reserved - now, 0)
else
  -- Turns are reserved in order, so the next is one period after the `calls`-th most recent.
  local earlier = redis.call('ZREVRANGE', TURNS, format_integer(calls - 1), format_integer(calls - 1), 'WITHSCORES')[2]
  wait = earlier and math.max(earlier - now + period, 0) or 0
  if wait <= max_wait then
    redis.call('ZADD', TURNS, now + wait, id)
    extend_ttl(TURNS, wait + retention)
  end
end
return string.format('%.17g', wait)
