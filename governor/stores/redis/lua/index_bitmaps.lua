-- For each term in ARGV, one string of its blocks and their bits. A client parses that faster than a list.

local bitmaps = {}
for i, term in ipairs(ARGV) do
  local blocks = members_of(BITMAPS, term)
  for j, member in ipairs(blocks) do
    blocks[j] = member:sub(#term + 2)
  end
  bitmaps[i] = table.concat(blocks)
end
return bitmaps
