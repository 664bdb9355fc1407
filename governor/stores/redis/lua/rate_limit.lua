-- Reserve the next slot under a rate limit. Returns the seconds until it.

local SLOTS = KEYS[1] -- sorted set: slots, by their scheduled time
local id, calls, period, max_wait = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local retention = math.max(period, tonumber(ARGV[1]))

redis.call('ZREMRANGEBYSCORE', SLOTS, '-inf', now - retention)

local wait
local reserved = redis.call('ZSCORE', SLOTS, id)
if reserved then
  wait = math.max(reserved - now, 0)
else
  -- Turns are reserved in order, so the next is one period after the `calls`-th most recent.
  local earlier = redis.call('ZREVRANGE', SLOTS, format_integer(calls - 1), format_integer(calls - 1), 'WITHSCORES')[2]
  wait = earlier and math.max(earlier - now + period, 0) or 0
  if wait <= max_wait then
    redis.call('ZADD', SLOTS, now + wait, id)
    extend_ttl(SLOTS, wait + retention)
  end
end
return string.format('%.17g', wait)
