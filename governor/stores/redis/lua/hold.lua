-- Take all the claims or none.

local id, lease, claims, spend = ARGV[2], ARGV[3], cjson.decode(ARGV[4]), ARGV[5]

local fits, balances, caps, hold = true, {}, {}, {}
for i, claim in ipairs(claims) do
  local cap = current_cap(claim.key, claim.window)
  cap.limit, cap.spends = claim.limit, claim.spends
  balances[i], caps[cap.name], hold[cap.name] = balance_of(cap, claim.limit), cap, claim
  fits = fits and cap.spent + cap.held + claim.amount <= tonumber(balances[i].limit)
  mark_thresholds(cap, claim, balances[i])
end

if redis.call('HEXISTS', HOLDS, id) == 1 or redis.call('ZSCORE', ENDED, id) then
  return reply(true, balances, crossings())
end

for name, cap in pairs(caps) do
  if fits then
    cap.held = cap.held + hold[name].amount
  end
  if fits or not cap.new then -- Its limit may have changed.
    write_cap(cap)
  end
end
if fits then
  if spend ~= '' then
    hold.spend = cjson.decode(spend)
    hold.spend.day = today()
  end
  redis.call('HSET', HOLDS, id, cjson.encode(hold))
  redis.call('ZADD', LEASES, now + lease, id)
end
return reply(fits, balances, crossings())
