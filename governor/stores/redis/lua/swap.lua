-- Compare-and-swap. Without the receipt, a retry after a lost reply would seem refused, and the caller would
-- apply its change twice.

local RECEIPT = KEYS[2]
local receipt_seconds, old, key = ARGV[2], ARGV[3], ARGV[4]

if redis.call('EXISTS', RECEIPT) == 1 then
  return 1
end
local value = redis.call('HGET', SPACE, key)
if (value and '=' .. value or '') ~= old then
  return 0
end
put(4)
redis.call('SET', RECEIPT, 1, 'EX', receipt_seconds)
return 1
