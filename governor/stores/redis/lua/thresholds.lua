-- Finds the thresholds that a cap has newly reached.

local CROSSINGS = KEYS[11] -- list: those that this hold has found, in case a reply is lost
local MILLION = 1e6

-- In two parts, since the whole product can pass 2^53.
local function share_of(limit, millionths)
  local rest = math.fmod(limit, MILLION)
  return (limit - rest) / MILLION * millionths + math.ceil(rest * millionths / MILLION)
end

local function mark_thresholds(cap, claim, balance)
  for _, millionths in ipairs(claim.thresholds or {}) do
    if cap.spent > 0 and cap.spent >= share_of(tonumber(balance.limit), millionths) then
      local marks = redis.call('HGET', THRESHOLDS, cap.name) or ','
      if not string.find(marks, ',' .. millionths .. ',', 1, true) then
        redis.call('HSET', THRESHOLDS, cap.name, marks .. millionths .. ',')
        redis.call('RPUSH', CROSSINGS, cjson.encode({ millionths, balance }))
        redis.call('EXPIRE', CROSSINGS, 86400)
      end
    end
  end
end

local function crossings()
  local found = redis.call('LRANGE', CROSSINGS, 0, -1)
  for i, text in ipairs(found) do
    found[i] = cjson.decode(text)
  end
  return found
end
