-- Set the feedback in a run's hash. Returns false if there is no such run, whose key would never expire.

return redis.call('HEXISTS', KEYS[1], 'run') == 1 and redis.call('HSET', KEYS[1], 'feedback', ARGV[1]) >= 0
