-- A put that applies only while one key has the expected value. Returns the value that the key had.

local expected, key = ARGV[2], ARGV[3]

local value = redis.call('HGET', SPACE, key)
if (value and '=' .. value or '') == expected then
  put(4)
end
return value or nil
