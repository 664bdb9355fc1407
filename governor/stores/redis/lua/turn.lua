-- Reserve the next turn under a rate limit. Returns the seconds until it.

local TURNS = KEYS[1] -- sorted set: turns, by their moment
local id, calls, period, max_wait = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local remember = math.max(period, tonumber(ARGV[1]))

redis.call('ZREMRANGEBYSCORE', TURNS, '-inf', now - remember)

local wait
local reserved = redis.call('ZSCORE', TURNS, id)
if reserved then
  wait = math.max(reserved - now, 0)
else
  -- Turns are given in order, so the next comes a period after the one that is `calls` places back.
  local earlier = redis.call('ZREVRANGE', TURNS, whole(calls - 1), whole(calls - 1), 'WITHSCORES')[2]
  wait = earlier and math.max(earlier - now + period, 0) or 0
  if wait <= max_wait then
    redis.call('ZADD', TURNS, now + wait, id)
    keep(TURNS, wait + remember)
  end
end
return string.format('%.17g', wait)
