-- End a hold. If the reply is lost, the receipt lets the retried request return the same answer.

local RECEIPT = KEYS[6]
local receipt_seconds, id, amounts = ARGV[2], ARGV[3], cjson.decode(ARGV[4])

if end_hold(id, amounts) then
  redis.call('SET', RECEIPT, 1, 'EX', receipt_seconds)
else
  remember_ended(id) -- A delayed hold request may still arrive.
end
return redis.call('EXISTS', RECEIPT)
