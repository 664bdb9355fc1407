-- An index of runs is two sorted sets of their ids: by when they started, and by when they expire.

-- Remove up to `limit` expired runs. Returns whether none remain.
local function prune(started, expiring, limit)
  local ids = expired_members(expiring, limit)
  for _, id in ipairs(ids) do
    redis.call('ZREM', started, id)
    redis.call('ZREM', expiring, id)
  end
  return #ids < limit
end
