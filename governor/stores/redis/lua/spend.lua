-- Rows of spending. They share one key, since a script must declare the keys that it uses, and an expired
-- hold can add to any row.

local function today()
  return string.format('%07d', math.floor(now / 86400))
end

local function add_to_row(series_and_day, row, totals, overflow_row, max_rows)
  local prefix = series_and_day .. row .. '\n'
  local old = redis.call('ZRANGEBYLEX', SPEND, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', 0, 1)[1]
  local sums = totals
  if old then
    sums = {}
    for total in string.gmatch(string.sub(old, #prefix + 1), '%S+') do
      sums[#sums + 1] = format_integer(total + totals[#sums + 1])
    end
    redis.call('ZREM', SPEND, old)
  elseif overflow_row then
    if redis.call('ZLEXCOUNT', SPEND, '[' .. series_and_day, '(' .. series_and_day .. '\255') >= max_rows then
      return add_to_row(series_and_day, overflow_row, totals)
    end
  end
  redis.call('ZADD', SPEND, 0, prefix .. table.concat(sums, ' '))
end

local function add_spend(entry, totals)
  for _, key in ipairs(entry.keys) do
    local series, row, overflow_row = unpack(key)
    add_to_row(series .. '\n' .. (entry.day or today()) .. '\n', row, totals, overflow_row, entry.max_rows)
  end
end
