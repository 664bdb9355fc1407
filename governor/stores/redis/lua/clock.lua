-- The server's clock, in seconds, and what depends on it.

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- Lua's own conversion keeps 14 digits. Doubles themselves are exact up to 2^53, about 9e15.
local function whole(number)
  return string.format('%.0f', number)
end

-- Make a key last for at least so long.
local function keep(key, seconds)
  local milliseconds = math.ceil(seconds * 1000)
  if redis.call('PTTL', key) < milliseconds then
    redis.call('PEXPIRE', key, whole(milliseconds))
  end
end

-- The members of a sorted set whose time has come. A limit of -1 is none.
local function due(key, limit)
  return redis.call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, limit)
end
