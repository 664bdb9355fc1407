-- The server's clock, in seconds, and helpers that use it.

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- Lua's own conversion keeps 14 digits. Doubles themselves are exact up to 2^53, about 9e15.
local function format_integer(number)
  return string.format('%.0f', number)
end

-- Raise a key's time to live to at least `seconds`.
local function extend_ttl(key, seconds)
  local milliseconds = math.ceil(seconds * 1000)
  if redis.call('PTTL', key) < milliseconds then
    redis.call('PEXPIRE', key, format_integer(milliseconds))
  end
end

-- The members of a sorted set whose score is in the past. A limit of -1 means no limit.
local function expired_members(key, limit)
  return redis.call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, limit)
end
