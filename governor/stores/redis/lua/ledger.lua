-- The prelude of every ledger script. It ends the holds whose lease has expired.

local function read_cap(name)
  local text = redis.call('HGET', CAPS, name)
  if not text then
    return nil
  end
  local spent, held, limit, spends = string.match(text, '(%S+) (%S+) (%S+) (%S+)')
  return { name = name, spent = tonumber(spent), held = tonumber(held), limit = limit, spends = spends }
end

-- The cap in its current window. If it is `new`, it has yet to be written.
local function current_cap(key, window)
  local ends_at = window_end(window, now)
  local name = window .. ':' .. format_integer(ends_at) .. ':' .. key
  return read_cap(name) or { name = name, spent = 0, held = 0, limit = '-1', spends = '1', new = true, ends_at = ends_at }
end

local function write_cap(cap)
  local text = table.concat({ format_integer(cap.spent), format_integer(cap.held), cap.limit, cap.spends }, ' ')
  redis.call('HSET', CAPS, cap.name, text)
  if cap.new and cap.ends_at > 0 then
    redis.call('ZADD', WINDOWS, cap.ends_at, cap.name)
  end
end

-- The cap as it is returned, under an override or else `limit`.
local function balance_of(cap, limit)
  local window, ends_at, key = string.match(cap.name, '^(%a*):(%d+):(.*)$')
  local override = redis.call('HGET', OVERRIDES, window .. ':' .. key)
  return {
    key = key,
    limit = override or limit,
    spent = format_integer(cap.spent),
    held = format_integer(cap.held),
    ends_at = ends_at,
    overridden = override ~= false,
  }
end

local function reply(ok, balances, crossings)
  local listed = redis.call('EXISTS', LISTED) == 1
  return cjson.encode({ ok = ok, balances = balances, crossings = crossings or {}, listed = listed })
end

local function remember_ended(id)
  redis.call('ZADD', ENDED, 'NX', now + IDEMPOTENCY_SECONDS, id)
  redis.call('EXPIRE', ENDED, IDEMPOTENCY_SECONDS)
end

-- With no `amounts`, the hold is charged in full. If it was open, returns its spending caps, each with its `claim`.
local function end_hold(id, amounts, totals)
  local text = redis.call('HGET', HOLDS, id)
  if not text then
    return nil
  end
  local hold, charged = cjson.decode(text), {}
  for name, claim in pairs(hold) do
    local cap = name ~= 'spend' and read_cap(name)
    if cap then -- Else its window has ended.
      cap.held, cap.claim = cap.held - claim.amount, claim
      if claim.spends == '1' then
        cap.spent = cap.spent + (amounts and (amounts[claim.key] or 0) or claim.amount)
        charged[#charged + 1] = cap
      end
      write_cap(cap)
    end
  end
  if hold.spend and (totals or not amounts) then
    add_spend(hold.spend, totals or hold.spend.totals)
  end
  redis.call('HDEL', HOLDS, id)
  redis.call('ZREM', LEASES, id)
  remember_ended(id)
  return charged
end

for _, id in ipairs(expired_members(LEASES, -1)) do
  end_hold(id)
end
for _, id in ipairs(expired_members(ENDED, 100)) do
  redis.call('ZREM', ENDED, id)
end
for _, name in ipairs(expired_members(WINDOWS, 100)) do
  redis.call('HDEL', CAPS, name)
  redis.call('HDEL', THRESHOLDS, name)
  redis.call('ZREM', WINDOWS, name)
end
