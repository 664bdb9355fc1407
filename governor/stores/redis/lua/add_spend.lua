-- Add a batch of spending, unless its writer has already added it.

local LAST_SEQUENCE = KEYS[11]
local writer_seconds, sequence = ARGV[2], ARGV[3]

if tonumber(sequence) > tonumber(redis.call('GET', LAST_SEQUENCE) or -1) then
  for _, entry in ipairs(cjson.decode(ARGV[4])) do
    add_spend(entry, entry.totals)
  end
  redis.call('SET', LAST_SEQUENCE, sequence, 'EX', writer_seconds)
end
return reply(true, {})
