-- End a hold. The receipt lets a request that is sent again give the answer that was lost.

local RECEIPT = KEYS[6]
local receipt_seconds, id, amounts = ARGV[2], ARGV[3], cjson.decode(ARGV[4])

if end_hold(id, amounts) then
  redis.call('SET', RECEIPT, 1, 'EX', receipt_seconds)
else
  remember_ended(id) -- Its request may still be on the way.
end
return redis.call('EXISTS', RECEIPT)
