-- Replace the feedback in a run's entry. ARGV has the run's id, the term, and the seconds that the run has left.

local id, term, seconds = ARGV[1], ARGV[2], tonumber(ARGV[3])

local number = map_get(NUMBERS, id)
if number then
  local old = read_entry(number)
  replace_entry(number, old, old:gsub(FEEDBACK_LINE, '') .. '\n' .. term)
else
  redis.call('ZADD', PENDING, 'NX', now + seconds, id)
  extend_ttl(PENDING, seconds)
end
-- So that an entry which is being made from the run as it was does not end its being pending.
redis.call('ZADD', PENDING, 'XX', 'INCR', 0.001, id)
