-- The ids from one place to another, newest first. Returns nothing while there is more to prune.

return prune(KEYS[1], KEYS[2], 1000) and redis.call('ZREVRANGE', KEYS[1], ARGV[1], ARGV[2])
