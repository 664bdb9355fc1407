-- Set the feedback in a run's hash, if there is one. Returns the milliseconds that the run has left, or nil.

if redis.call('HEXISTS', KEYS[1], 'run') == 1 then
  redis.call('HSET', KEYS[1], 'feedback', ARGV[1])
  return redis.call('PTTL', KEYS[1])
end
