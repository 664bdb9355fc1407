-- Add to what some balances have spent, unless the first must cover it and would fall below zero.

local record, ids, entry = ARGV[2], cjson.decode(ARGV[3]), cjson.decode(ARGV[4])
local usd, covered = tonumber(entry.totals[1]), ARGV[5] == '1'

local repeated = redis.call('SISMEMBER', AUDIT, record) == 1
local applies = not repeated and (not covered or current_cap(unpack(ids[1])).spent + usd >= 0)

local balances = {}
for i, id in ipairs(ids) do
  local cap = current_cap(unpack(id))
  if applies then
    cap.spent = math.max(cap.spent + usd, 0)
    write_cap(cap)
  end
  balances[i] = balance_of(cap, cap.limit)
end
if applies then
  add_spend(entry, entry.totals)
  redis.call('SADD', AUDIT, record)
end
return reply(applies or repeated, balances)
