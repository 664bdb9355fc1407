-- Up to ARGV[1] pending ids, each followed by its expiry. Returns nil if more expired runs remain to be pruned.

return prune(200) and redis.call('ZRANGE', PENDING, 0, ARGV[1] - 1, 'WITHSCORES')
