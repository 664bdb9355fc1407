-- The prelude of every ledger script. It ends the holds whose lease has expired.

local CAPS = KEYS[1] -- hash: "<window>:<ends at>:<key>" to "<spent> <held> <limit> <spends>"
local WINDOWS = KEYS[2] -- sorted set: the caps that have a window, by its end
local HOLDS = KEYS[3] -- hash: open hold to its claims, as JSON
local LEASES = KEYS[4] -- sorted set: open holds, by the end of their lease
local ENDED = KEYS[5] -- sorted set: ended holds, by when they may be forgotten
local IDEMPOTENCY_SECONDS = tonumber(ARGV[1])

local function read_cap(name)
  local text = redis.call('HGET', CAPS, name)
  if not text then
    return nil
  end
  local spent, held, limit, spends = string.match(text, '(%S+) (%S+) (%S+) (%S+)')
  return { spent = tonumber(spent), held = tonumber(held), limit = limit, spends = spends }
end

local function write_cap(name, cap)
  local text = table.concat({ format_integer(cap.spent), format_integer(cap.held), cap.limit, cap.spends }, ' ')
  redis.call('HSET', CAPS, name, text)
end

local function remember_ended(id)
  redis.call('ZADD', ENDED, 'NX', now + IDEMPOTENCY_SECONDS, id)
  redis.call('EXPIRE', ENDED, IDEMPOTENCY_SECONDS)
end

-- With no `amounts`, the hold is charged in full. Returns whether it was open.
local function end_hold(id, amounts)
  local claims = redis.call('HGET', HOLDS, id)
  if not claims then
    return false
  end
  for name, claim in pairs(cjson.decode(claims)) do
    local cap = read_cap(name)
    if cap then -- Else its window has ended.
      cap.held = cap.held - claim.amount
      if claim.spends == '1' then
        cap.spent = cap.spent + (amounts and (amounts[claim.key] or 0) or claim.amount)
      end
      write_cap(name, cap)
    end
  end
  redis.call('HDEL', HOLDS, id)
  redis.call('ZREM', LEASES, id)
  remember_ended(id)
  return true
end

for _, id in ipairs(expired_members(LEASES, -1)) do
  end_hold(id, nil)
end
for _, id in ipairs(expired_members(ENDED, 100)) do
  redis.call('ZREM', ENDED, id)
end
for _, name in ipairs(expired_members(WINDOWS, 100)) do
  redis.call('HDEL', CAPS, name)
  redis.call('ZREM', WINDOWS, name)
end
