-- Rows of spending. They share one key, since a script must declare the keys that it uses, and an expired
-- hold can add to any row.

local function today()
  return string.format('%07d', math.floor(now / 86400))
end

local function add_to_row(series_and_day, row, max_rows, totals)
  local prefix = series_and_day .. row .. '\n'
  local old = redis.call('ZRANGEBYLEX', SPEND, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', 0, 1)[1]
  local sums = totals
  if old then
    sums = {}
    for total in string.gmatch(string.sub(old, #prefix + 1), '%S+') do
      sums[#sums + 1] = format_integer(total + totals[#sums + 1])
    end
    redis.call('ZREM', SPEND, old)
  elseif max_rows > 0 then
    if redis.call('ZLEXCOUNT', SPEND, '[' .. series_and_day, '(' .. series_and_day .. '\255') >= max_rows then
      return
    end
  end
  redis.call('ZADD', SPEND, 0, prefix .. table.concat(sums, ' '))
end

local function add_spend(entry, totals)
  for _, key in ipairs(entry.keys) do
    local series, row, max_rows = unpack(key)
    add_to_row(series .. '\n' .. (entry.day or today()) .. '\n', row, max_rows, totals)
  end
end
