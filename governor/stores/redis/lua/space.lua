-- Helpers that write working records. A value is sent as '' for none, or as '=' followed by its bytes.

local SPACE = KEYS[1]
local milliseconds = ARGV[1] -- '' for no expiry

-- Apply the keys and values from ARGV[first] on, and restart the time to live.
local function put(first)
  for i = first, #ARGV, 2 do
    local key, value = ARGV[i], ARGV[i + 1]
    if value == '' then
      redis.call('HDEL', SPACE, key)
    else
      redis.call('HSET', SPACE, key, string.sub(value, 2))
    end
  end
  if milliseconds == '' then
    redis.call('PERSIST', SPACE)
  else
    redis.call('PEXPIRE', SPACE, milliseconds)
  end
end
