-- The index of runs, which run_index.py in the folder of all stores explains.

-- The first release keeps only the first two. Its workers add every run to PENDING, which is how it comes to be indexed.
local STARTED = KEYS[1] -- all ids, by start
local PENDING = KEYS[2] -- the ids whose entries are missing or stale, by expiry
local INDEXED = KEYS[3] -- the ids that have an entry, by expiry
local NUMBERS = KEYS[4] -- a sorted map from id to number
local ENTRIES = KEYS[5] -- a hash of entries by number, and of the `last` number given
local BITMAPS = KEYS[6] -- a sorted map from term and block to bits
local BOUNDS = KEYS[7] -- a hash of bounds by block
local TASK_STARTED, TASK_EXPIRING = KEYS[8], KEYS[9] -- one task's ids, if the script is given a task

local BLOCK_SIZE, ANY_RUN = 1024, '["run"]'
local NO_BITS = string.rep('\0', BLOCK_SIZE / 8)
local FEEDBACK_LINE = '\n%["feedback",[^\n]*'

-- A sorted map is a sorted set whose members are a key, SEPARATOR and a value. Neither byte occurs in UTF-8.
local SEPARATOR, LAST_BYTE = '\254', '\255'

local function members_of(map, key)
  return redis.call('ZRANGEBYLEX', map, '[' .. key .. SEPARATOR, '(' .. key .. LAST_BYTE)
end

local function map_get(map, key)
  local member = members_of(map, key)[1]
  return member and string.sub(member, #key + 2)
end

local function map_replace(map, key, old, new)
  if new then
    redis.call('ZADD', map, 0, key .. SEPARATOR .. new)
  end
  if old and old ~= new then
    redis.call('ZREM', map, key .. SEPARATOR .. old)
  end
end

local function set_bit(term, number, is_set)
  local block, place = math.floor(number / BLOCK_SIZE), number % BLOCK_SIZE
  local key = term .. SEPARATOR .. struct.pack('>I4', block)
  local old = map_get(BITMAPS, key)
  local bits, at, mask = old or NO_BITS, math.floor(place / 8) + 1, bit.lshift(1, place % 8)
  local byte = is_set and bit.bor(bits:byte(at), mask) or bit.band(bits:byte(at), bit.bnot(mask))
  bits = bits:sub(1, at - 1) .. string.char(byte) .. bits:sub(at + 1)
  map_replace(BITMAPS, key, old, bits ~= NO_BITS and bits)
  if bits == NO_BITS and term == ANY_RUN then
    redis.call('HDEL', BOUNDS, block)
  end
end

local function terms_of(entry)
  local terms = {}
  for term in string.gmatch(entry, '\n([^\n]+)') do
    terms[term] = true
  end
  return terms
end

-- An entry that is missing is ''.
local function read_entry(number)
  return redis.call('HGET', ENTRIES, number) or ''
end

local function replace_entry(number, old, new)
  local before, after = terms_of(old), terms_of(new)
  for _, terms in ipairs({ before, after }) do
    for term in pairs(terms) do
      if before[term] ~= after[term] then
        set_bit(term, number, after[term])
      end
    end
  end
  if new == '' then
    redis.call('HDEL', ENTRIES, number)
  else
    redis.call('HSET', ENTRIES, number, new)
  end
end

local function widen_bounds(block, started_at, usd)
  local stored = redis.call('HGET', BOUNDS, block) or struct.pack('>I4ddd', block, started_at, started_at, usd)
  local _, first, last, most = struct.unpack('>I4ddd', stored)
  first, last, most = math.min(first, started_at), math.max(last, started_at), math.max(most, usd)
  redis.call('HSET', BOUNDS, block, struct.pack('>I4ddd', block, first, last, most))
end

-- An entry without feedback keeps that of the one it replaces.
local function put_entry(id, expires_at, entry, started_at, usd)
  local number = map_get(NUMBERS, id)
  if not number then
    number = format_integer(redis.call('HINCRBY', ENTRIES, 'last', 1))
    map_replace(NUMBERS, id, nil, number)
  end
  local old = read_entry(number)
  if not entry:find(FEEDBACK_LINE) then
    entry = entry .. (old:match(FEEDBACK_LINE) or '')
  end
  replace_entry(number, old, entry)
  widen_bounds(math.floor(number / BLOCK_SIZE), tonumber(started_at), tonumber(usd))
  redis.call('ZADD', INDEXED, expires_at, id)
end

local function remove_entry(id)
  local number = map_get(NUMBERS, id)
  if number then
    replace_entry(number, read_entry(number), '')
    map_replace(NUMBERS, id, number, nil)
  end
  redis.call('ZREM', INDEXED, id)
end

local function remove_run(id)
  remove_entry(id)
  redis.call('ZREM', PENDING, id)
  redis.call('ZREM', STARTED, id)
end

local function remove_from_task(id)
  redis.call('ZREM', TASK_STARTED, id)
  redis.call('ZREM', TASK_EXPIRING, id)
end

-- Remove up to `limit` expired runs from each set. Returns whether none remain.
local function prune(limit)
  local finished = true
  local function remove_expired(set, remove)
    local ids = expired_members(set, limit)
    for _, id in ipairs(ids) do
      remove(id)
    end
    finished = finished and #ids < limit
  end
  remove_expired(PENDING, remove_run)
  remove_expired(INDEXED, function(id)
    -- A later write has prolonged a run that is pending.
    local remove = redis.call('ZSCORE', PENDING, id) and remove_entry or remove_run
    remove(id)
  end)
  if TASK_EXPIRING then
    remove_expired(TASK_EXPIRING, remove_from_task)
  end
  return finished
end

local function keep_keys(seconds)
  for _, key in ipairs(KEYS) do
    extend_ttl(key, seconds)
  end
end
