-- Set an override, or with '' for its limit clear it.

local record, name, limit = ARGV[2], ARGV[3], ARGV[4]

if redis.call('SADD', AUDIT, record) == 0 then
  return
elseif limit == '' then
  redis.call('HDEL', OVERRIDES, name)
else
  redis.call('HSET', OVERRIDES, name, limit)
end
