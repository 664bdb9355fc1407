-- End a hold. If the reply is lost, the receipt lets the retried request return the same answer.

local RECEIPT = KEYS[12]
local receipt_seconds, id, amounts, totals = ARGV[2], ARGV[3], cjson.decode(ARGV[4]), ARGV[5]

local charged, balances = end_hold(id, amounts, totals ~= '' and cjson.decode(totals)), {}
if not charged then
  remember_ended(id) -- A delayed hold request may still arrive.
  return redis.call('GET', RECEIPT) or reply(false, balances, crossings())
end

for i, cap in ipairs(charged) do
  balances[i] = balance_of(cap, cap.claim.limit)
  mark_thresholds(cap, cap.claim, balances[i])
end
local answer = reply(true, balances, crossings())
redis.call('SET', RECEIPT, answer, 'EX', receipt_seconds)
return answer
