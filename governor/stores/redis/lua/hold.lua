-- Take all the claims or none. Returns nil if they are taken, else spent, held and window end for each.

local id, lease, claims = ARGV[2], ARGV[3], cjson.decode(ARGV[4])

if redis.call('HEXISTS', HOLDS, id) == 1 or redis.call('ZSCORE', ENDED, id) then
  return false
end

local fits, balances, found, taken = true, {}, {}, {}
for i, claim in ipairs(claims) do
  local ends_at = window_end(claim.window, now)
  local name = claim.window .. ':' .. format_integer(ends_at) .. ':' .. claim.key
  local cap = read_cap(name) or { spent = 0, held = 0, new = true }
  cap.limit, cap.ends_at = claim.limit, ends_at
  found[name], taken[name] = cap, claim
  balances[i] = { format_integer(cap.spent), format_integer(cap.held), format_integer(ends_at) }
  fits = fits and cap.spent + cap.held + claim.amount <= tonumber(claim.limit)
end

if not fits then
  for name, cap in pairs(found) do
    if not cap.new then
      write_cap(name, cap) -- Its limit may have changed.
    end
  end
  return balances
end

for name, cap in pairs(found) do
  cap.held, cap.spends = cap.held + taken[name].amount, taken[name].spends
  write_cap(name, cap)
  if cap.new and cap.ends_at > 0 then
    redis.call('ZADD', WINDOWS, cap.ends_at, name)
  end
end
redis.call('HSET', HOLDS, id, cjson.encode(taken))
redis.call('ZADD', LEASES, now + lease, id)
return false
