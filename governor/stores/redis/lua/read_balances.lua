-- Return the balances for a list of keys and windows.

local balances = {}
for i, id in ipairs(cjson.decode(ARGV[2])) do
  local cap = current_cap(unpack(id))
  balances[i] = balance_of(cap, cap.limit)
end
return reply(true, balances)
