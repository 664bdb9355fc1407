-- A range of run ids, newest first. Returns nil if more expired runs remain to be pruned.

return prune(KEYS[1], KEYS[2], 1000) and redis.call('ZREVRANGE', KEYS[1], ARGV[1], ARGV[2])
