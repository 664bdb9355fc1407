-- An index of runs is two sorted sets of their ids: by when they started, and by when they expire.

-- Take up to `limit` expired runs out. Returns whether that was all.
local function prune(started, expiring, limit)
  local ids = due(expiring, limit)
  for _, id in ipairs(ids) do
    redis.call('ZREM', started, id)
    redis.call('ZREM', expiring, id)
  end
  return #ids < limit
end
