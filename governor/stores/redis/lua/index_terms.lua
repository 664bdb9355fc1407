-- The first ARGV[2] terms that start with ARGV[1]. It skips the other blocks of each.

local terms, from, to = {}, '[' .. ARGV[1], '(' .. ARGV[1] .. LAST_BYTE
while #terms < tonumber(ARGV[2]) do
  local member = redis.call('ZRANGEBYLEX', BITMAPS, from, to, 'LIMIT', 0, 1)[1]
  if not member then
    break
  end
  terms[#terms + 1] = member:sub(1, member:find(SEPARATOR, 1, true) - 1)
  from = '(' .. terms[#terms] .. LAST_BYTE
end
return terms
